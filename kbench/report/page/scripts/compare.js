// Any two commits of one environment, or two environments.

// The verdicts that are shown unfolded, in their order, each with its style.
const NEWS = {wrong: 'worse', failed: 'worse', lost: 'worse', slower: 'worse', unsure: 'soft', faster: 'better', mended: 'better', differs: ''};
const OF_A_SIZE = {slower: 'larger', faster: 'smaller'};

// The commit that a hash or its start names, or why there is none.
function findCommit(text, environment) {
  const {name, commits: measured, unbuilt} = environments[environment];
  const start = text.trim().toLowerCase(), places = measured.filter(place => commits[place][0].startsWith(start));
  if (places.length > 1) return {text, problem: `“${text}” is the start of ${places.length} commits.`};
  if (!places.length) return {text, problem: `There are no results for the commit ${text.slice(0, 12)} on ${name}.`};
  const [place] = places;
  return {place, text: commits[place][0], problem: place in unbuilt && `${short(place)} does not build on ${name}${unbuilt[place] ? `: ${unbuilt[place]}` : '.'}`};
}

// By default B is the newest commit. A is the one before it, or in another environment the same.
function findSides(asked) {
  const has = (environment, text) => findCommit(text, environment).place !== undefined;
  const given = ['a', 'b'].map(name => asked.get(name)).filter(Boolean);
  const usual = environments.find((_, i) => given.every(text => has(i, text))) ?? environments[0];
  const names = [asked.get('env') || usual.name];
  names.push(asked.get('env_b') || names[0]);
  const [ofA, ofB] = names.map(environmentNamed), unknown = names.find(name => environmentNamed(name) < 0);
  const sides = (a, b) => [a, b].map((side, i) => ({...side, where: names[i], environment: [ofA, ofB][i]}));
  if (unknown) return sides(...['a', 'b'].map(x => ({text: asked.get(x) ?? '', problem: `No environment is named “${unknown}”.`})));

  const built = i => environments[i].commits.filter(place => !(place in environments[i].unbuilt));
  const inA = new Set(built(ofA)), newest = built(ofB).findLast(place => inA.has(place)) ?? environments[ofB].commits.at(-1);
  const b = findCommit(asked.get('b') || commits[newest][0], ofB), earlier = built(ofA).findLast(place => place < b.place);
  if (asked.get('a') || ofA !== ofB) return sides(findCommit(asked.get('a') || b.text, ofA), b);
  if (earlier !== undefined) return sides(findCommit(commits[earlier][0], ofA), b);
  return sides({text: '', problem: !b.problem && `No earlier commit was measured on ${names[0]}.`}, b);
}

// The verdict on two results of one series that are on one scale, and their ratio's interval.
function judge(a, b, ratio, {threshold}, {isNoisy}) {
  const direction = b.value > a.value ? 'slower' : 'faster', within = `within ${Number((100 * threshold).toPrecision(3))}%`;
  const isPaired = Boolean(a.group || a.control);
  if (!threshold) return [a.value === b.value ? 'same' : direction, 'exact'];
  if (isPaired && a.group === b.group) return ['same', 'shared'];
  const reach = isPaired ? Math.exp(margin(a, b)) : Infinity, size = Math.max(ratio, 1 / ratio);
  const interval = reach ** 2 < 1000 ? ratios(ratio, ratio / reach, ratio * reach).slice(1).join('-') : '';
  const isSure = isPaired ? size > reach : a.level !== b.level;
  if (size > 1 + threshold) return [isSure ? direction : 'unsure', interval];
  if (!isNoisy && size === 1) return ['same', 'exact'];
  return [size * reach <= 1 + threshold ? within : 'no change seen', interval];
}

// A step brings the figures that the overview has. Other pairs get theirs here.
function change(runs, line, chart, sides) {
  const [a, b] = runs, isOneEnvironment = sides[0].environment === sides[1].environment;
  const step = isOneEnvironment && line.steps.find(({ends}) => ends.every((place, i) => place === sides[i].place));
  if (step) return step;
  const isOneScale = isOneEnvironment && a?.origin === b?.origin;
  const numbers = runs.map(run => run && ran(run) ? (isOneScale ? run.value : run.raw) : undefined);
  const printed = isExact => runs.map((run, i) => numbers[i] === undefined ? DATA.outcomes[run?.value] ?? 'not measured'
    : quantity(chart.work ? chart.work / numbers[i] : numbers[i], chart.unit, isExact));
  const rounded = printed(false), isHidden = rounded[0] === rounded[1] && numbers[0] !== numbers[1] && !chart.isNoisy;
  if (numbers.includes(undefined)) {
    const verdict = b && !ran(b) ? b.value : a && b ? 'mended' : 'one side only';
    const cause = runs.findLast(run => run && !ran(run))?.cause;
    return {verdict, cause, size: 1, cells: [DATA.outcomes[verdict] ?? verdict, '', '', ...rounded]};
  }
  const ratio = numbers[0] === numbers[1] ? 1 : numbers[1] / numbers[0], size = Math.max(ratio, 1 / ratio);
  const [verdict, interval] = isOneScale ? judge(a, b, ratio, line, chart) : [size > 1 + line.threshold ? 'differs' : 'alike', ''];
  const word = isOneScale ? (chart.unit !== 'seconds' && OF_A_SIZE[verdict]) || verdict : isOneEnvironment ? 'across a break' : 'no verdict';
  const values = (isHidden ? printed(true) : rounded).map(text => isOneScale ? text : `${text} raw`);
  return {verdict, size, cells: [word, ratioOrDifference(...numbers, ratio, chart.unit), interval, ...values]};
}

// The rows of one series. `default` joins the implementation that it took, if they agree.
function changesOf(lines, chart, sides) {
  const rows = new Map();
  for (const name of new Set(lines.flatMap(each => Object.keys(each ?? {})))) {
    const both = lines.map(each => own(each, name)), runs = both.map((line, i) => runAt(line, sides[i].place));
    const line = both[1] ?? both[0];
    if (runs.some(Boolean) && (line.isJudged || sides[0].environment !== sides[1].environment)) {
      rows.set(name, {...change(runs, line, chart, sides), name, chart, cases: Number(line.isJudged), taken: takenAt(line, sides[1].place)});
    }
  }
  const twin = rows.get('default'), taken = rows.get(twin?.taken);
  if (taken && taken.verdict === twin.verdict) {
    taken.name += ' = default';
    taken.cases += twin.cases;
    rows.delete('default');
  }
  return [...rows.values()];
}

async function allChanges(sides) {
  const every = await Promise.all(Object.entries(subjects).map(async ([key, subject]) => {
    const results = await resultsOf(subject);
    const charts = Object.assign({}, ...sides.map(({environment}) => subject.charts[environment]));
    return Object.entries(charts).filter(([series, chart]) => series === chart.of).flatMap(([series, chart]) => {
      const lines = sides.map(({environment}) => own(results[environment], series));
      const href = link({view: 'workload', name: key, series, env: sides[lines[1] ? 1 : 0].where});
      return changesOf(lines, chart, sides).map(row => ({...row, href, title: `${subject.title}: ${chart.label}`}));
    });
  }));
  const rank = row => [...Object.keys(NEWS), row.verdict].indexOf(row.verdict);
  return every.flat().sort((x, y) => rank(x) - rank(y) || y.size - x.size || 0);
}

const byKind = rows => DATA.kinds.map(kind => [kind, rows.filter(row => row.chart.kind === kind)]).filter(([, own]) => own.length);

function changeTables(rows) {
  const name = row => styled('',
    element('a', {href: row.href}, row.title, ' ', styled('soft', row.name)),
    row.cause ? element('div', {className: 'about'}, element('bdi', {}, row.cause)) : '');
  const tables = byKind(rows).map(([kind, ofKind]) => table([kind, 'verdict', 'B/A', DATA.interval, 'A', 'B'], ofKind.map(row => [
    name(row), styled(NEWS[row.verdict] ?? 'soft', row.cells[0]), ...row.cells.slice(1),
  ]), 2));
  return [...tables, meanings(rows.flatMap(({cells}) => [cells[0], cells[2]]))];
}

const casesIn = rows => rows.reduce((sum, row) => sum + row.cases, 0);

function summary(changed, every) {
  const parts = byKind(changed).map(([kind, rows]) => {
    const words = rows.map(row => row.cells[0].replace(/,.*/, '').replace('no verdict', 'different'));
    return `${kind}: ${[...new Set(words)].map(word => `${words.filter(x => x === word).length} ${word}`).join(', ')}`;
  });
  const compared = every.filter(row => row.cells[1]);
  const news = parts.join('; ').replace(/^./, first => first.toUpperCase()) || (compared.length && 'No change was seen in those');
  return `Compared ${fixed(casesIn(compared), 0)} of the suite's ${counted(DATA.suiteCases, 'case')}.${news ? ` ${news}.` : ''}`;
}

function fillFold(fold, rows, words) {
  fold.hidden = !rows.length;
  $('summary', fold).textContent = `${counted(casesIn(rows) || rows.length, 'case')} ${words}`;
  $('div', fold).replaceChildren(...changeTables(rows));
}

// Links that compare B's commit in its environment with the same in each other one.
function otherEnvironments({place, text, where, environment}) {
  return environments.filter((other, i) => i !== environment && other.commits.includes(place)).map(({name}) => element('div', {},
    element('a', {href: link({view: 'compare', env: where, env_b: name, a: text, b: text})}, `Compare ${short(place)} here with the same on `, element('bdi', {}, name))));
}

const compare = {
  // All that is shown goes into the address, so that no default moves it now or in a shared link.
  change(asked, form) {
    for (const [field, value] of new FormData(form)) if (value) asked.set(field, value);
  },

  async show(section, asked) {
    const sides = findSides(asked), [a, b] = sides;
    menu(section, 'env', environmentOptions(), a.where);
    menu(section, 'env_b', [['', 'the same as A'], ...environmentOptions()], asked.get('env_b') ?? '');
    sides.forEach((side, i) => {
      const measured = environments[side.environment]?.commits.toReversed() ?? [];
      menu(section, 'ab'[i], measured.map(place => [commits[place][0], named(place).slice(0, 90)]), side.text);
    });
    $('.sides').replaceChildren(...sides.flatMap(({place, where, environment}, i) => place === undefined ? [] : [
      element('dt', {}, 'AB'[i]),
      element('dd', {}, commitWithSubject(place, environment), ' ', element('bdi', {className: 'soft'}, `on ${where}`)),
    ]));
    $('.versus', section).replaceChildren(...a.place === b.place && a.where !== b.where ? [] : otherEnvironments(b));
    const title = `Compare ${sides.map(({text}) => text.slice(0, 8)).filter(Boolean).join(' with ')}`;
    if (isMissing(section, [...new Set([a.problem, b.problem])].filter(Boolean).join(' '))) return title;

    const every = await allChanges(sides), changed = every.filter(row => row.verdict in NEWS);
    const unseen = every.filter(({verdict}) => ['no change seen', 'alike'].includes(verdict));
    const alone = every.filter(({verdict}) => verdict === 'one side only');
    const listed = new Set([...changed, ...unseen, ...alone]);
    if (a.place !== b.place) $('.sides').append(element('dt', {}, 'Diff'), element('dd', {}, element('code', {}, `git diff ${short(a.place)} ${short(b.place)}`)));
    $('.counts', section).textContent = summary(changed, every);
    $('.changed', section).replaceChildren(...changeTables(changed));
    fillFold($('.unseen', section), unseen, 'with no change seen, and none ruled out');
    fillFold($('.rest', section), every.filter(row => !listed.has(row)), 'shown to be the same, or within the threshold');
    fillFold($('.alone', section), alone, 'measured on one side only');
    return title;
  },
};

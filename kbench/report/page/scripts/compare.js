// Any two commits of one environment, or two environments.

// The verdicts that are shown unfolded, in their order, each with its style.
const NEWS = {failed: 'worse', lost: 'worse', slower: 'worse', unsure: 'soft', faster: 'better', mended: 'better', differs: ''};
const OF_A_SIZE = {slower: 'larger', faster: 'smaller'};

// The commit that a hash or its start names, or why there is none.
function findCommit(text, environment) {
  const {name, commits: measured, unbuilt} = environments[environment];
  const start = text.trim().toLowerCase(), places = measured.filter(place => commits[place][0].startsWith(start));
  if (places.length > 1) return {text, problem: `“${text}” is the start of ${places.length} commits.`};
  if (!places.length) return {text, problem: `There are no results for the commit ${text.slice(0, 12)} on ${name}.`};
  const [place] = places;
  return {place, text: commits[place][0], problem: unbuilt.includes(place) && `${short(place)} does not build on ${name}.`};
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

  const built = i => environments[i].commits.filter(place => !environments[i].unbuilt.includes(place));
  const inA = new Set(built(ofA)), newest = built(ofB).findLast(place => inA.has(place)) ?? environments[ofB].commits.at(-1);
  const b = findCommit(asked.get('b') || commits[newest][0], ofB), earlier = built(ofA).findLast(place => place < b.place);
  if (asked.get('a') || ofA !== ofB) return sides(findCommit(asked.get('a') || b.text, ofA), b);
  if (earlier !== undefined) return sides(findCommit(commits[earlier][0], ofA), b);
  return sides({text: '', problem: !b.problem && `No earlier commit was measured on ${names[0]}.`}, b);
}

// The verdict on two results of one series that are on one scale, and their ratio's interval.
function judge(a, b, ratio, {threshold}) {
  const direction = b.value > a.value ? 'slower' : 'faster', within = `within ${Number((100 * threshold).toPrecision(3))}%`;
  const isPaired = Boolean(a.group || a.control);
  if (!threshold) return [a.value === b.value ? 'same' : direction, 'exact'];
  if (isPaired && a.group === b.group) return ['same', 'shared'];
  const reach = isPaired ? Math.exp(margin(a, b)) : Infinity, size = Math.max(ratio, 1 / ratio);
  const interval = reach ** 2 < 1000 ? ratios(ratio, ratio / reach, ratio * reach).slice(1).join('-') : '';
  const isSure = isPaired ? size > reach : a.level !== b.level;
  return [size <= 1 + threshold ? within : isSure ? direction : 'unsure', interval];
}

// A step brings the figures that the overview has. Other pairs get theirs here.
function change(runs, line, chart, sides) {
  const [a, b] = runs, isOneEnvironment = sides[0].environment === sides[1].environment;
  const step = isOneEnvironment && line.steps.find(({ends}) => ends.every((place, i) => place === sides[i].place));
  if (step) return step;
  const isOneScale = isOneEnvironment && a?.origin === b?.origin;
  const numbers = runs.map(run => run && ran(run) ? (isOneScale ? run.value : run.raw) : undefined);
  const printed = isExact => runs.map((run, i) => numbers[i] === undefined ? run?.value ?? 'not measured'
    : quantity(chart.work ? chart.work / numbers[i] : numbers[i], chart.unit, isExact));
  const rounded = printed(false), isHidden = rounded[0] === rounded[1] && numbers[0] !== numbers[1] && !chart.isNoisy;
  if (numbers.includes(undefined)) {
    const verdict = b && !ran(b) ? b.value : a && b ? 'mended' : 'one side only';
    return {verdict, size: 1, cells: [verdict, '', '', ...rounded]};
  }
  const ratio = numbers[0] === numbers[1] ? 1 : numbers[1] / numbers[0], size = Math.max(ratio, 1 / ratio);
  const [verdict, interval] = isOneScale ? judge(a, b, ratio, line) : [size > 1 + line.threshold ? 'differs' : 'alike', ''];
  const word = isOneScale ? (chart.unit !== 'seconds' && OF_A_SIZE[verdict]) || verdict : isOneEnvironment ? 'across a break' : 'no verdict';
  const shown = Number.isFinite(ratio) ? ratios(ratio)[0] : 'from 0';
  return {verdict, size, cells: [word, shown, interval, ...isHidden ? printed(true) : rounded]};
}

// The rows of one series. `default` joins the implementation that it took, if they agree.
function changesOf(lines, chart, sides) {
  const rows = new Map();
  for (const name of new Set(lines.flatMap(each => Object.keys(each ?? {})))) {
    const both = lines.map(each => own(each, name)), runs = both.map((line, i) => runAt(line, sides[i].place));
    const line = both[1] ?? both[0];
    if (runs.some(Boolean) && (line.isJudged || sides[0].environment !== sides[1].environment)) {
      rows.set(name, {...change(runs, line, chart, sides), name, chart, taken: takenAt(line, sides[1].place)});
    }
  }
  const twin = rows.get('default'), taken = rows.get(twin?.taken);
  if (taken && taken.verdict === twin.verdict) {
    taken.name += ' = default';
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
  return byKind(rows).map(([kind, ofKind]) => table([kind, 'verdict', 'B/A', 'interval', 'A', 'B'], ofKind.map(row => [
    element('a', {href: row.href}, row.title, ' ', element('span', {className: 'soft'}, row.name)),
    element('span', {className: NEWS[row.verdict] ?? 'soft'}, row.cells[0]),
    ...row.cells.slice(1),
  ]), 2));
}

function summary(changed, rest, sides) {
  const parts = byKind(changed).map(([kind, rows]) => {
    const words = rows.map(row => row.cells[0].replace(/,.*/, '').replace('no verdict', 'different'));
    return `${kind}: ${[...new Set(words)].map(word => `${words.filter(x => x === word).length} ${word}`).join(', ')}`;
  });
  const every = [...changed, ...rest], has = (i, text) => every.some(row => row.cells[i] === text);
  const calm = every.some(row => row.cells[1]) ? 'Nothing changed beyond its threshold' : 'No case was measured on both sides';
  return [
    `${parts.join('; ').replace(/^./, first => first.toUpperCase()) || calm}.`,
    sides[0].environment !== sides[1].environment && 'Two environments are not measured together, so these ratios include the load on each and get no verdict.',
    has(0, 'across a break') && 'No control joins the results across a break, so their ratios get no verdict.',
    has(2, 'medians') && 'Where it says “medians”, A and B are the medians of the results on each side of the step, as in the overview.',
  ].filter(Boolean).join(' ');
}

const compare = {
  change(asked, name, form) {
    // The environment stays put. With another one, A goes back to its default.
    asked.set('env', form.env.value);
    if (name.startsWith('env')) asked.delete('a');
  },

  async show(section, asked) {
    const sides = findSides(asked), [a, b] = sides;
    menu(section, 'env', environmentOptions(), a.where);
    menu(section, 'env_b', [['', 'the same as A'], ...environmentOptions()], asked.get('env_b') ?? '');
    sides.forEach((side, i) => {
      const measured = environments[side.environment]?.commits.toReversed() ?? [];
      menu(section, 'ab'[i], measured.map(place => [commits[place][0], named(place).slice(0, 90)]), side.text);
    });
    $('.sides').replaceChildren(...sides.flatMap(({place, where}, i) => place === undefined ? [] : [
      element('dt', {}, 'AB'[i]),
      element('dd', {}, commitWithSubject(place), ' ', element('bdi', {className: 'soft'}, `on ${where}`)),
    ]));
    const title = `Compare ${sides.map(({text}) => text.slice(0, 8)).filter(Boolean).join(' with ')}`;
    if (isMissing(section, [...new Set([a.problem, b.problem])].filter(Boolean).join(' '))) return title;

    const every = await allChanges(sides);
    const changed = every.filter(row => row.verdict in NEWS), rest = every.filter(row => !(row.verdict in NEWS));
    if (a.place !== b.place) $('.sides').append(element('dt', {}, 'Diff'), element('dd', {}, element('code', {}, `git diff ${short(a.place)} ${short(b.place)}`)));
    $('.counts', section).textContent = summary(changed, rest, sides);
    $('.changed', section).replaceChildren(...changeTables(changed));
    $('.rest', section).hidden = !rest.length;
    const alone = rest.filter(row => row.verdict === 'one side only').length;
    const folded = [[rest.length - alone, 'within the threshold'], [alone, 'measured on one side only']].filter(([count]) => count);
    $('.rest summary', section).textContent = folded.map(([count, words]) => `${counted(count, 'case')} ${words}`).join(', ');
    $('.rest div', section).replaceChildren(...changeTables(rest));
    return title;
  },
};

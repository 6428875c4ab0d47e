// One series of one workload, in one environment.

// A history has one scale, in times and in rates. Only the machine's limits are raw.
const shownValue = (run, {work, isRaw}) => work ? work / (isRaw ? run.raw : run.value) : run.value;

// The factors by which the interval lies below and above what is shown, if it has any bounds.
function reachOf({below, above}, {work}) {
  if (above !== DATA.tooFewSamples) return work ? [above, below] : [below, above];
}

const aged = age => age && element('b', {className: 'stale'}, age);

// One line stands for `default` and the implementation that it always took.
function namedLines(lines) {
  const every = Object.entries(lines).filter(([, line]) => !line.sameAs);
  return every.map(([name, line]) => ({...line, name, title: lines.default?.sameAs === name ? `${name} = default` : name}));
}

function intervalOf(run, chart) {
  const reach = reachOf(run, chart), shown = factor => quantity(shownValue(run, chart) * factor, chart.unit);
  if (!reach) return 'too few samples';
  const [below, above] = reach;
  return below * above > 1 ? `${shown(1 / below)} to ${shown(above)}` : '';
}

function historyRow(title, run, chart, environment) {
  const {commits: measured} = environments[environment];
  const count = run.first === run.last ? 1 : measured.indexOf(run.last) - measured.indexOf(run.first) + 1;
  const range = count === 1 ? commitWithSubject(run.first, environment)
    : styled('', commitLink(run.first, environment), ' to ', commitLink(run.last, environment), `, ${counted(count, 'commit')}`);
  if (ran(run)) return [range, title, quantity(shownValue(run, chart), chart.unit), intervalOf(run, chart)];
  range.append(element('div', {className: 'about'}, element('bdi', {}, run.cause)));
  return [range, title, styled('worse', DATA.outcomes[run.value]), ''];
}

function sayHowOld(section, lines, environment) {
  const last = Math.max(...lines.filter(line => line.isJudged || lines.length === 1).map(({runs}) => runs.at(-1).last));
  const isOld = last >= 0 && ageOf(last);
  $('.age', section).replaceChildren(...isOld ? [
    `Its newest result is ${ageOf(last)}, from `, commitLink(last, environment), '. What has changed since does not show here.',
  ] : []);
}

function fillTables(section, lines, chart, environment) {
  const titles = ['Commits', 'Implementation', `${chart.label}${chart.isRaw ? ', raw' : ''}`, '99% interval'];
  const of = pairs => table(titles, pairs.map(([title, run]) => historyRow(title, run, chart, environment)), 2);
  const every = lines.flatMap(({title, runs}) => runs.map(run => [title, run]));
  const latest = table([...titles, 'Age'], lines.map(({title, runs}) => [
    ...historyRow(title, runs.at(-1), chart, environment), aged(ageOf(runs.at(-1).last)),
  ]), 2);
  $('.latest', section).replaceChildren(element('h3', {}, `Latest: ${chart.label}`), latest);
  $('.history summary', section).textContent = `History: ${chart.label}, ${counted(every.length, 'result')}`;
  // A long history takes a while to lay out, so it waits until it is opened.
  const fold = $('.history', section), body = $('div', fold);
  body.replaceChildren();
  fold.ontoggle = () => fold.open && !body.firstChild && body.append(of(every.sort(([, a], [, b]) => b.last - a.last)));
  fold.ontoggle();
}

const workload = {
  // A default may depend on the other menu, which must not move.
  change(asked, form) {
    for (const [field, value] of new FormData(form)) asked.set(field, value);
  },

  async show(section, asked) {
    const name = asked.get('name') ?? '', subject = own(subjects, name);
    $('h2', section).textContent = subject?.title ?? 'No such workload';
    $('.shapes', section).textContent = subject?.shapes ?? '';
    $('form', section).hidden = !subject;
    if (isMissing(section, !subject && `No workload is named “${name}”.`)) return 'No such workload';

    const having = Object.keys(subject.charts), wanted = asked.get('series');
    const usual = having.find(each => own(subject.charts[each], wanted)) ?? having[0];
    const where = asked.get('env') ?? environments[usual].name, environment = environmentNamed(where);
    const series = wanted ?? Object.keys(subject.charts[environment] ?? subject.charts[usual])[0];
    const known = Object.assign({}, ...Object.values(subject.charts));
    const chart = own(subject.charts[environment], series), label = own(known, series)?.label ?? `“${series}”`;
    menu(section, 'series', Object.entries(known).map(([key, x]) => [key, x.label]), series);
    menu(section, 'env', environmentOptions(), where);
    const title = `${subject.title}: ${label}`;
    if (isMissing(section, environment < 0 ? `No environment is named “${where}”.`
      : !chart && `${title} is not measured here, on ${where}.`)) return title;

    const lines = namedLines((await resultsOf(subject))[environment][chart.of]), kernel = subject.kernel[environment];
    $('.chosen', section).textContent = `${label}, on ${where}`;
    $('.description', section).textContent = chart.about;
    $('.asv', section).href = lines[0].address;
    $('.whole', section).href = link({view: 'workload', name, series, env: where});
    $('.whole', section).hidden = !['from', 'to', 'hide'].some(key => asked.has(key));
    sayHowOld(section, lines, environment);
    fillTables(section, lines, chart, environment);
    const rows = kernel?.rows.map(cells => [...cells.slice(0, -1), aged(cells.at(-1))]) ?? [];
    $('.kernel', section).hidden = kernel?.series !== series;
    $('.kernel div', section).replaceChildren(table(['Implementation', ...DATA.kernelColumns, 'Age'], rows));
    drawHistory($('.plot', section), lines, chart, asked);
    return title;
  },
};

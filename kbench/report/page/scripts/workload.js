// One series of one workload, in one environment.

const shownValue = (run, {work}) => work ? work / run.raw : run.value;
const reachOf = ({below, above}, {work}) => work ? [above, below] : [below, above];

// One line stands for `default` and the implementation that it always took.
function namedLines(lines) {
  const every = Object.entries(lines).filter(([, line]) => !line.sameAs);
  return every.map(([name, line]) => [lines.default?.sameAs === name ? `${name} = default` : name, line]);
}

function historyRow(name, run, chart, environment) {
  const {commits: measured} = environments[environment];
  const shown = factor => quantity(shownValue(run, chart) * factor, chart.unit);
  const [below, above] = reachOf(run, chart), interval = below * above > 1 ? `${shown(1 / below)} to ${shown(above)}` : '';
  const count = run.first === run.last ? 1 : measured.indexOf(run.last) - measured.indexOf(run.first) + 1;
  const range = count === 1 ? commitWithSubject(run.first)
    : element('span', {}, commitLink(run.first), ' to ', commitLink(run.last), `, ${counted(count, 'commit')}`);
  return [range, name, ran(run) ? shown(1) : run.value.replace('unbuilt', 'does not build'), interval];
}

function fillTables(section, lines, chart, environment) {
  const titles = ['Commits', 'Implementation', chart.label, '99% interval'];
  const of = pairs => table(titles, pairs.map(([name, run]) => historyRow(name, run, chart, environment)), 2);
  const every = lines.flatMap(([name, {runs}]) => runs.map(run => [name, run]));
  const latest = of(lines.map(([name, {runs}]) => [name, runs.at(-1)]));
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
  change(asked, name, form) {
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
    $('.asv', section).href = lines[0][1].address;
    fillTables(section, lines, chart, environment);
    $('.kernel', section).hidden = kernel?.series !== series;
    $('.kernel div', section).replaceChildren(table(['Implementation', ...DATA.kernelColumns], kernel?.rows ?? []));
    drawHistory($('.plot', section), lines, chart);
    return title;
  },
};

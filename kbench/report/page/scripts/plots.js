// The roofline and a series' history. Plotly is unpacked when the first of them is needed.

const COLOURS = ['#2f86d1', '#2a9d8f', '#e08a1e', '#9b7fc4', '#d1495b', '#7f9c3a', '#c76fb0', '#a9744f'];
const forPlotly = text => text.replace(/[&<>]/g, sign => `&#${sign.charCodeAt(0)};`);
const extremes = values => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
const MOST_MARKERS = 200;  // A longer line has neither markers nor bars, which would merge.
let plotly;

// A point's `customdata` says all about it. That goes below the plot, where no edge cuts it off.
async function plot(box, traces, xaxis, yaxis, shapes = []) {
  const readout = box.nextElementSibling;
  readout.textContent = '';
  box.ariaBusy = 'true';
  await (plotly ??= unpack($('#plotly').textContent).then(text => document.head.append(element('script', {text}))));
  const colour = name => getComputedStyle(box).getPropertyValue(name);
  const axis = {gridcolor: colour('--line'), zeroline: false, automargin: true};
  const layout = {
    xaxis: {...axis, ...xaxis}, yaxis: {...axis, ...yaxis}, shapes, colorway: COLOURS,
    font: {color: colour('--ink')}, paper_bgcolor: colour('--paper'), plot_bgcolor: colour('--paper'),
    margin: {t: 10, r: 30, b: 10, l: 10}, showlegend: true, legend: {orientation: 'h', yanchor: 'bottom', y: 1},
    dragmode: matchMedia('(pointer: coarse)').matches ? false : 'zoom',  // A finger scrolls.
  };
  await Plotly.newPlot(box, traces, layout, {displayModeBar: false, responsive: true});
  for (const event of ['plotly_hover', 'plotly_click']) {
    box.on(event, ({points}) => readout.textContent = points[0].customdata ?? '');
  }
  box.ariaBusy = null;
}

function drawRoofline(box) {
  const traces = environments[box.dataset.environment].roofline;
  const axis = (name, unit) => {
    const [low, high] = extremes(traces.flatMap(trace => trace[name])).map(Math.log10);
    // Whole powers of ten, so that even one point has ticks around it.
    const range = [Math.floor(low) - 0.15, Math.ceil(high) + 0.15];
    return {type: 'log', range, dtick: 1, tickformat: '~r', ticksuffix: ` ${unit}`};
  };
  plot(box, traces, {...axis('x', 'FLOP/B'), title: {text: 'Arithmetic intensity', standoff: 8}}, axis('y', 'TFLOP/s'));
}

function historyTrace(name, runs, chart) {
  const points = [];
  let before;
  for (const run of runs) {
    const isBreak = before && ran(run) && before.origin !== run.origin;
    if (isBreak || !ran(run)) points.push({x: run.first - 0.5, y: null, above: 1, below: 1, isBreak});
    if (!ran(run)) continue;
    before = run;
    const y = shownValue(run, chart), [below, above] = reachOf(run, chart);
    for (const x of new Set([run.first, run.last])) points.push({x, y, above, below, text: quantity(y, chart.unit)});
  }
  const isDense = points.length > MOST_MARKERS;
  const trace = {
    name: forPlotly(name || chart.label), mode: isDense ? 'lines' : 'lines+markers',
    x: points.map(({x}) => x), y: points.map(({y}) => y), hoverinfo: 'text',
    hovertext: points.map(({text}) => forPlotly(text ?? '')),
    customdata: points.map(({x, text}) => text && `${name || chart.label}: ${text} at ${named(x)}`),
    error_y: {
      array: points.map(({y, above}) => y * (above - 1)), thickness: 1, width: 0, visible: !isDense,
      arrayminus: points.map(({y, below}) => y * (1 - 1 / below)),
    },
  };
  if (name === 'baseline') trace.line = {dash: 'dot', color: '#8a94a0'};
  // Where it took another implementation, that one's line shows through.
  if (name === 'default') Object.assign(trace, {line: {dash: 'dash'}, marker: {symbol: 'circle-open', size: 10}});
  return [trace, points.filter(({isBreak}) => isBreak).map(({x}) => x)];
}

// The values alone set the range, so that one wide interval cannot flatten the rest.
function valueAxis(low, high, {unit, work, isNoisy}) {
  const symbol = own({seconds: 's', bytes: 'B'}, unit);
  const ticksuffix = symbol ?? (unit === 'ratio' ? '×' : ` ${forPlotly(unit)}`);
  const title = {standoff: 8, text: `${work ? 'higher' : 'lower'} is better`};
  const axis = {tickformat: symbol ? '.3~s' : '.3~r', ticksuffix, title};
  if (low > 0 && high > 5 * low) {
    const range = [low / 1.3, high * 1.3].map(Math.log10);
    // Plotly's own ticks between two powers of ten would have no unit.
    const powers = Array.from({length: Math.ceil(range[1] - range[0]) + 1}, (_, i) => 10 ** (Math.floor(range[0]) + i));
    const tickvals = powers.flatMap(power => (high > 1000 * low ? [1] : [1, 2, 5]).map(digit => digit * power));
    return {...axis, type: 'log', range, tickvals};
  }
  const top = high > 0 ? 1.15 * high : 1, isWhole = !isNoisy && Number.isInteger(high) && top < 8;
  return {...axis, type: 'linear', range: [Math.min(0, low) - top / 50, top], ...isWhole && {dtick: 1}};
}

function drawHistory(box, lines, chart) {
  const drawn = lines.map(([name, {runs}]) => historyTrace(name, runs, chart));
  const traces = drawn.map(([trace]) => trace), band = {type: 'rect', yref: 'paper', y0: 0, y1: 1, fillcolor: '#8883', line: {width: 0}};
  const bands = [...new Set(drawn.flatMap(([, breaks]) => breaks))].map(x => ({...band, x0: x - 0.3, x1: x + 0.3}));
  const values = traces.flatMap(trace => trace.y).filter(y => y !== null);
  const [low, high] = values.length ? extremes(values) : [0, 0];
  const ended = lines.flatMap(([name, {runs}]) => runs.filter(run => ['failed', 'lost'].includes(run.value)).map(run => [name, run]));
  if (ended.length) {
    traces.push({
      name: 'failed or lost', mode: 'markers', marker: {symbol: 'x', size: 11, color: '#d1495b'}, hoverinfo: 'text',
      x: ended.map(([, run]) => run.first), y: ended.map(() => high), hovertext: ended.map(([, run]) => run.value),
      customdata: ended.map(([name, run]) => `${name || chart.label}: ${run.value} at ${named(run.first)}`),
    });
  }
  const [first, last] = extremes(lines.flatMap(([, {runs}]) => [runs[0].first, runs.at(-1).last]));
  const count = Math.max(1, Math.floor(box.clientWidth / 130) - 1);
  const tickvals = [...new Set(Array.from({length: count + 1}, (_, i) => first + Math.round(i * (last - first) / count)))];
  plot(box, traces, {tickvals, ticktext: tickvals.map(short)}, valueAxis(low, high, chart), bands);
}

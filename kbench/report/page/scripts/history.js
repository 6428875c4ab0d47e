// The plot of a series' history. The address holds its range of commits and its hidden lines.

const MOST_MARKERS = 200;  // A longer line has neither markers nor bars, which would merge.
const MOST_STEPS_MARKED = 8;

function historyTrace({name, title, runs}, chart) {
  const points = [];
  let before;
  for (const run of runs) {
    const isBreak = before && ran(run) && before.origin !== run.origin;
    if (isBreak || !ran(run)) points.push({x: run.first - 0.5, y: null, above: 1, below: 1, isBreak});
    if (!ran(run)) continue;
    before = run;
    const y = shownValue(run, chart), [below, above] = reachOf(run, chart) ?? [1, 1];
    for (const x of new Set([run.first, run.last])) points.push({x, y, above, below, text: quantity(y, chart.unit)});
  }
  const isDense = points.length > MOST_MARKERS, color = colourOf(name);
  const trace = {
    name: forPlotly(title || chart.label), meta: name, mode: isDense ? 'lines' : 'lines+markers',
    x: points.map(({x}) => x), y: points.map(({y}) => y), hoverinfo: 'text',
    line: {color, dash: own({baseline: 'dot', default: 'dash'}, name) ?? 'solid'},
    // Where `default` took another implementation, that one's line shows through.
    marker: name === 'default' ? {color, symbol: 'circle-open', size: 10} : {color},
    hovertext: points.map(({text}) => forPlotly(text ?? '')),
    customdata: points.map(({x, text}) => text && `${title || chart.label}: ${text} at ${named(x)}`),
    error_y: {
      array: points.map(({y, above}) => y * (above - 1)), thickness: 1, width: 0, visible: !isDense,
      arrayminus: points.map(({y, below}) => y * (1 - 1 / below)),
    },
  };
  return [trace, points.filter(({isBreak}) => isBreak).map(({x}) => x)];
}

// A cross lies at its own line's last value, or else its first. A line with none takes `otherwise`.
function crosses({name, title, runs}, chart, otherwise) {
  const points = runs.filter(run => !ran(run) && run.value !== 'unbuilt').flatMap(run => {
    const nearest = runs.findLast(other => ran(other) && other.last < run.first) ?? runs.find(ran);
    return [...new Set([run.first, run.last])].map(x => ({x, y: nearest ? shownValue(nearest, chart) : otherwise, run}));
  });
  return {
    mode: 'markers', showlegend: false, marker: {symbol: 'x', size: 12, color: colourOf(name)}, hoverinfo: 'text',
    x: points.map(({x}) => x), y: points.map(({y}) => y), hovertext: points.map(({run}) => DATA.outcomes[run.value]),
    customdata: points.map(({x, run}) => `${title || chart.label}: ${DATA.outcomes[run.value]} at ${named(x)}\n${run.cause}`),
  };
}

// The values alone set the range, so that one wide interval cannot flatten the rest.
function valueAxis(low, high, {unit, work, isNoisy, isRaw}) {
  const symbol = own({seconds: 's', bytes: 'B'}, unit);
  const ticksuffix = symbol ?? (unit === 'ratio' ? '×' : ` ${forPlotly(unit)}`);
  const title = {standoff: 8, text: `${isRaw ? 'raw; ' : ''}${work ? 'higher' : 'lower'} is better`};
  const axis = {tickformat: symbol ? '.3~s' : '.3~r', ticksuffix, title, fixedrange: true};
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

function commitAxis(first, last, width) {
  const count = Math.max(1, Math.floor(width / 130) - 1), room = Math.max(0.3, (last - first) / 40);
  const tickvals = [...new Set(Array.from({length: count + 1}, (_, i) => first + Math.round(i * (last - first) / count)))];
  return {tickvals, ticktext: tickvals.map(short), range: [first - room, last + room]};
}

// Labels the largest steps, up or down.
function stepLabels(lines, chart, isShown, yaxis, box) {
  const steps = lines.filter(line => line.isJudged).flatMap(line => line.steps.map(step => ({...step, run: runAt(line, step.ends[1])})));
  const largest = steps.filter(({ends, run}) => isShown(ends[1]) && run && ran(run)).sort((a, b) => b.size - a.size);
  return largest.slice(0, MOST_STEPS_MARKED).map(({ends, run, verdict, cells}) => {
    const y = shownValue(run, chart), color = getComputedStyle(box).getPropertyValue(verdict === 'slower' ? '--red' : '--green');
    const text = forPlotly(`${cells[0].replace(/,.*/, '')} ${cells[1]}`);
    return {x: ends[1], y: yaxis.type === 'log' ? Math.log10(y) : y, text, font: {color}, arrowcolor: color, arrowwidth: 1, standoff: 7, ax: -34, ay: -20};
  });
}

// The places that `from` and `to` name, within those that have results.
function shownRange(lines, asked) {
  const whole = extremes(lines.flatMap(({runs}) => [runs[0].first, runs.at(-1).last]));
  const ends = ['from', 'to'].map((end, i) => {
    const place = asked.get(end) ? commits.findIndex(([hash]) => hash.startsWith(asked.get(end))) : -1;
    return place < 0 ? whole[i] : place;
  });
  return ends.sort((a, b) => a - b);
}

async function drawHistory(box, lines, chart, asked) {
  const hidden = asked.getAll('hide'), shown = lines.filter(({name}) => !hidden.includes(name));
  const [first, last] = shownRange(lines, asked), isShown = place => first <= place && place <= last;
  const runs = shown.flatMap(line => line.runs).filter(run => ran(run) && run.first <= last && first <= run.last);
  const values = runs.map(run => shownValue(run, chart)), lowest = values.length ? extremes(values)[0] : 0;
  const ended = shown.map(line => crosses(line, chart, lowest)).filter(({x}) => x.length);
  values.push(...ended.flatMap(({x, y}) => y.filter((_, i) => isShown(x[i]))));

  const drawn = lines.map(line => historyTrace(line, chart));
  const traces = drawn.map(([trace]) => ({...trace, visible: !hidden.includes(trace.meta) || 'legendonly'}));
  const band = {type: 'rect', yref: 'paper', y0: 0, y1: 1, fillcolor: '#8883', line: {width: 0}};
  const shapes = [...new Set(drawn.flatMap(([, breaks]) => breaks))].map(x => ({...band, x0: x - 0.3, x1: x + 0.3}));
  const yaxis = valueAxis(...values.length ? extremes(values) : [0, 0], chart);
  const annotations = stepLabels(shown, chart, isShown, yaxis, box);
  await plot(box, [...traces, ...ended], {xaxis: commitAxis(first, last, box.clientWidth), yaxis, shapes, annotations});

  box.on('plotly_legenddoubleclick', () => false);
  box.on('plotly_legendclick', ({curveNumber}) => {
    const {name} = lines[curveNumber];
    navigate(next => hidden.includes(name) ? next.delete('hide', name) : next.append('hide', name));
    return false;
  });
  box.on('plotly_relayout', ({'xaxis.range[0]': left, 'xaxis.range[1]': right}) => {
    const hashAt = x => short(Math.min(Math.max(Math.round(x), 0), commits.length - 1));
    if (left !== undefined) navigate(next => [next.set('from', hashAt(left)), next.set('to', hashAt(right))]);
  });
}

// What all plots share. Plotly is unpacked when the first of them is needed.

const COLOURS = ['#2f86d1', '#e08a1e', '#2a9d8f', '#9b7fc4', '#7f9c3a', '#c76fb0', '#a9744f', '#4a5fc1'];
const forPlotly = text => text.replace(/[&<>]/g, sign => `&#${sign.charCodeAt(0)};`);
const extremes = values => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
let plotly;

// A colour stands for one implementation, in every plot.
function colourOf(implementation) {
  const ours = DATA.implementations.filter(name => name !== 'baseline');
  return implementation === 'baseline' ? '#8a94a0' : COLOURS[ours.indexOf(implementation) % COLOURS.length];
}

// `read` gives the text for a point. That goes below the plot, where no edge cuts it off.
async function plot(box, traces, {xaxis, yaxis, ...others}, read = point => point.customdata ?? '') {
  const readout = box.nextElementSibling;
  readout.textContent = '';
  box.ariaBusy = 'true';
  await (plotly ??= unpack($('#plotly').textContent).then(text => document.head.append(element('script', {text}))));
  const colour = name => getComputedStyle(box).getPropertyValue(name);
  const axis = {gridcolor: colour('--line'), zeroline: false, automargin: true};
  const layout = {
    xaxis: {...axis, ...xaxis}, yaxis: {...axis, ...yaxis},
    font: {color: colour('--ink')}, paper_bgcolor: colour('--paper'), plot_bgcolor: colour('--paper'),
    margin: {t: 10, r: 30, b: 10, l: 10}, showlegend: true, legend: {orientation: 'h', yanchor: 'bottom', y: 1},
    dragmode: matchMedia('(pointer: coarse)').matches ? false : 'zoom',  // A finger scrolls.
    ...others,
  };
  // Plotly takes one tap for a double click.
  await Plotly.newPlot(box, traces, layout, {displayModeBar: false, responsive: true, doubleClick: false, showTips: false});
  for (const event of ['plotly_hover', 'plotly_click']) {
    box.on(event, ({points}) => readout.textContent = read(points[0]));
  }
  box.ariaBusy = null;
}

// The roofline of one environment, for all ops or for the one that the address names.

const NEAR_PIXELS = 10, NARROW_PIXELS = 600;

// A mark may hide others, so all that are near it are read together.
function marksNear({x, y, xaxis, yaxis}, traces) {
  const distance = (trace, i) => Math.hypot(xaxis.d2p(trace.x[i]) - xaxis.d2p(x), yaxis.d2p(trace.y[i]) - yaxis.d2p(y));
  return traces.flatMap(trace => trace.customdata.filter((_, i) => distance(trace, i) < NEAR_PIXELS)).join('\n');
}

function drawRoofline(box) {
  const every = environments[box.dataset.environment].roofline, roofs = every.filter(({meta}) => !meta);
  const ofOps = every.filter(({meta}) => meta), ofOne = ofOps.filter(({meta}) => meta.op === address().get('op'));
  const options = [['', 'all'], ...ofOps.map(({meta}) => [meta.op, meta.op])];
  menu(box.previousElementSibling, 'op', options, ofOne[0]?.meta.op ?? '');
  const marks = (ofOne.length ? ofOne : ofOps).map(trace => (
    {...trace, marker: {...trace.marker, color: trace.meta.implementations.map(colourOf)}}));
  const isNarrow = box.clientWidth < NARROW_PIXELS;
  const axis = (name, unit, title) => {
    const [low, high] = extremes([...marks, ...ofOne.length ? [] : roofs].flatMap(trace => trace[name])).map(Math.log10);
    // Whole powers of ten, so that even one point has ticks around it.
    const range = [Math.floor(low) - 0.15, Math.ceil(high) + 0.15];
    const text = isNarrow ? [title, unit].filter(Boolean).join(', ') : title;
    return {type: 'log', range, fixedrange: true, dtick: 1, tickformat: '~r', ticksuffix: isNarrow ? '' : ` ${unit}`, title: {text, standoff: 8}};
  };
  const legend = {orientation: 'h', yanchor: 'bottom', y: 1, itemclick: false, itemdoubleclick: false, maxheight: 0.5, font: {size: isNarrow ? 10 : 12}};
  const layout = {xaxis: axis('x', 'FLOP/B', 'Arithmetic intensity'), yaxis: axis('y', 'TFLOP/s', ''), legend};
  plot(box, [...marks, ...roofs], layout, point => marksNear(point, marks));
}

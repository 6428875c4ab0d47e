// Figures for any two results, by the rules of kbench/units.py and kbench/stats/estimates.py.
'use strict';

const DATA = JSON.parse(document.getElementById('data').textContent);
const SCALES = {
  seconds: [[1, 's'], [1e-3, 'ms'], [1e-6, 'µs'], [1e-9, 'ns']],
  bytes: [[1e9, 'GB'], [1e6, 'MB'], [1e3, 'kB'], [1, 'B']],
};

const grouped = text => text.replace(/^-?\d+/, whole => whole.replace(/\B(?=(\d{3})+$)/g, ','));
const decimals = value => Math.max(0, 2 - Number(value.toExponential(2).split('e')[1]));
const fixed = (value, places) => grouped(value.toFixed(Math.min(places, 100)));
const counted = (count, noun) => `${fixed(count, 0)} ${noun}${count === 1 ? '' : 's'}`;

function quantity(value, unit, isExact = false) {
  const scales = Object.hasOwn(SCALES, unit) ? SCALES[unit] : [[1, unit === 'ratio' ? '' : unit]];
  const [scale, name] = scales.find(([least]) => Math.abs(value) >= 0.9995 * least) ?? scales.at(-1);
  const isCountable = !['seconds', 'ratio'].includes(unit) && !unit.includes('/');
  if (isExact || (scale === 1 && isCountable && Number.isInteger(value))) {
    return `${grouped(String(Number(value.toPrecision(15))))} ${unit === 'bytes' ? 'B' : unit}`;
  }
  return `${value ? fixed(value / scale, decimals(value / scale)) : 0} ${name}`.trim();
}

function ratios(ratio, ...ends) {
  const places = Math.max(decimals(ratio || 1), ratio < 1.1 ? 3 : 0);
  return [ratio, ...ends].map(value => fixed(value, places));
}

// Half the width of the interval of two paired results' log ratio.
function margin(a, b) {
  const [old, next] = a.control === b.group ? [b, a] : [a, b];
  let variance = next.error ** 2, freedom = next.freedom;
  if (next.control === old.group) {
    variance += next.controlError ** 2;
  } else {
    variance += old.error ** 2;
    if (old.control !== next.control || old.inherited !== next.inherited) {
      variance += Math.abs(old.inherited - next.inherited) + old.transient + next.transient;
    }
    freedom = Math.abs(next.carriedFreedom - old.carriedFreedom) + Math.max(old.freedom, next.freedom);
  }
  return freedom ? DATA.margins[Math.min(freedom, DATA.margins.length) - 1] * Math.sqrt(variance) : Infinity;
}

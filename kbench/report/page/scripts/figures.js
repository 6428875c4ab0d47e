// What the rules of translation.py need of JavaScript's own formatting.
'use strict';

const DATA = JSON.parse(document.getElementById('data').textContent);

const grouped = text => text.replace(/^-?\d+/, whole => whole.replace(/\B(?=(\d{3})+$)/g, ','));
const exponent = value => Number(value.toExponential(2).split('e')[1]);
const fixed = (value, places) => grouped(value.toFixed(Math.min(places, 100)));
const everyDigit = value => grouped(String(Number(value.toPrecision(15))));

// Half the width of the interval of two paired results' log ratio.
function margin(a, b) {
  const [error, freedom] = errorBetween(a, b);
  return freedom ? DATA.margins[Math.min(freedom, DATA.margins.length) - 1] * error : Infinity;
}

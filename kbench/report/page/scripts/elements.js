// The pieces that the views are made of. All text goes in as text.

const {commits, environments, subjects} = DATA;

const $ = (selector, within = document) => within.querySelector(selector);
const link = parts => `#${new URLSearchParams(parts)}`;
const own = (object, key) => object && Object.hasOwn(object, key) ? object[key] : undefined;
const short = place => commits[place][0].slice(0, 8);
const ageOf = place => commits[place][2] ? `${counted(commits[place][2], 'commit')} old` : '';
const markOf = place => DATA.outcomes[commits[place][3]] ?? '';
const named = place => [short(place), markOf(place) && `[${markOf(place)}]`, commits[place][1]].filter(Boolean).join(' ');
const styled = (className, ...children) => element('span', {className}, ...children);
const environmentNamed = name => environments.findIndex(each => each.name === name);
const environmentOptions = () => environments.map(({name}) => [name, name]);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function commitLink(place, environment) {
  const [hash] = commits[place], {diffs} = document.body.dataset;
  const href = diffs ? diffs + hash : link({view: 'compare', env: environments[environment].name, b: hash});
  return element('a', {href}, element('code', {}, short(place)));
}

function commitWithSubject(place, environment) {
  const mark = markOf(place) && element('b', {className: 'worse mark'}, ` ${markOf(place)}`);
  return styled('', commitLink(place, environment), ' ', element('bdi', {}, commits[place][1]), mark);
}

// Explains the words that these cells use.
function meanings(cells) {
  const text = [...new Set(cells)].join('|');
  const used = Object.entries(DATA.words).filter(([word]) => new RegExp(`\\b${word}\\b`).test(text));
  return element('p', {className: 'about meanings'}, ...used.flatMap(([word, meaning]) => [element('b', {}, word), `: ${meaning}. `]));
}

// The first column is a name. Those from `firstFigure` on are figures.
function table(titles, rows, firstFigure = 1) {
  const style = i => i >= firstFigure ? 'number' : i ? '' : 'wide';
  const body = element('tbody');
  for (const cells of rows) {
    body.append(element('tr', {}, ...cells.map((cell, i) => {
      const made = element('td', {className: style(i)}, cell);
      made.dataset.label = titles[i];
      return made;
    })));
  }
  const heading = element('tr', {}, ...titles.map((title, i) => element('th', {className: style(i)}, title)));
  return element('table', {className: 'cards'}, element('thead', {}, heading), body);
}

// Fills a menu with [value, text] pairs. What was asked for is shown even if it is none of them.
function menu(section, name, options, chosen) {
  const select = $(`[name=${name}]`, section);
  const extra = options.some(([value]) => value === chosen) ? [] : [[chosen, `${chosen || 'none'} (no results)`]];
  select.replaceChildren(...[...extra, ...options].map(([value, text]) => new Option(text, value)));
  select.value = chosen;
}

// Says what the address asks for and the report lacks. With no problem, it shows the results.
function isMissing(section, problem) {
  $('.missing', section).textContent = problem || '';
  $('.found', section).hidden = Boolean(problem);
  return Boolean(problem);
}

// Shows the view that the address names. The browser's history keeps the reader's place in each.

const rooflines = new IntersectionObserver(seen => seen.filter(x => x.isIntersecting).forEach(({target}) => {
  rooflines.unobserve(target);
  drawRoofline(target);
}), {rootMargin: '200px'});

const overview = {
  show(section, asked) {
    const query = showQuery(section, asked);
    for (const row of section.querySelectorAll('.trends tbody tr')) row.hidden = !matches(query, `${row.cells[0].textContent} ${row.dataset.name}`);
    section.querySelectorAll('.roofline').forEach(box => rooflines.observe(box));
    return $('h2', section).textContent;
  },
};

const unknown = {
  show(section, asked) {
    $('.missing', section).textContent = `The report has no view named “${asked.get('view')}”.`;
    return 'No such view';
  },
};

// Each shows itself and returns its title. `change` may adjust the address after a menu's choice.
const VIEWS = {overview, search, workload, compare, unknown};
const FOLDS = [...document.querySelectorAll('details')], USUALLY_OPEN = FOLDS.map(fold => fold.open);
const main = $('main'), address = () => new URLSearchParams(location.hash.slice(1));
let shown = Promise.resolve(), shownHash;

function keepPlace() {
  if (shownHash !== location.hash || main.ariaBusy) return;
  history.replaceState({top: scrollY, open: FOLDS.map(fold => fold.open)}, '');
}

async function render(takesFocus) {
  const asked = address(), wanted = asked.get('view') ?? 'overview', name = own(VIEWS, wanted) ? wanted : 'unknown';
  const section = $(`#${name}`), {top, open} = history.state ?? {top: 0, open: USUALLY_OPEN};
  shownHash = location.hash;
  for (const each of main.children) each.hidden = each !== section;
  for (const item of $('nav').children) item.ariaCurrent = item.hash === `#view=${name}` ? 'page' : null;
  FOLDS.forEach((fold, i) => fold.open = (open.length === FOLDS.length ? open : USUALLY_OPEN)[i]);
  document.title = `${await VIEWS[name].show(section, asked)} · ${document.body.dataset.project}`;
  if (takesFocus) $(name === 'search' ? 'input' : 'h2', section).focus({preventScroll: true});
  scrollTo(0, top);
}

// Views wait for their results, so they take turns: the last address is the one that stays.
function show(takesFocus) {
  main.ariaBusy = 'true';
  const turn = shown = shown.then(() => render(takesFocus)).catch(reportError).then(() => {
    if (turn === shown) main.ariaBusy = null;
  });
}

// Lets `edit` change the address, and shows that with the reader's place kept.
function navigate(edit, how = 'pushState') {
  const asked = address(), place = {top: scrollY, open: FOLDS.map(fold => fold.open)};
  edit(asked);
  history[how](place, '', `#${asked}`);
  show(false);
}

addEventListener('input', ({target}) => navigate(asked => {
  VIEWS[target.closest('section').id].change?.(asked, target.form);
  asked.set(target.name, target.value);
}, target.type === 'search' ? 'replaceState' : 'pushState'));
addEventListener('submit', event => {
  event.preventDefault();
  if (event.target.q) shown.then(() => $(':is(li, tbody tr):not([hidden]) a', event.target.parentElement)?.click());
});
addEventListener('keydown', event => {
  if (event.key !== '/' || event.target.form) return;
  event.preventDefault();
  keepPlace();
  location.hash = 'view=search';
});
for (const event of ['click', 'toggle', 'scrollend']) addEventListener(event, keepPlace, true);
addEventListener('hashchange', () => show(true));
matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => show(false));
history.scrollRestoration = 'manual';
show(false);

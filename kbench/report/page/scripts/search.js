// Searching the workloads, and the overview's cases. Every word of the query has to occur in an item.

// Both spellings of a dtype become one, in brackets so that f16 is no part of bf16.
const canonical = text => text.toLowerCase().replace(/\s*,\s*(?=\d)/g, ',').replace(
  /(?<![a-z])(?:(b?f)(?:loat|p)?|(u?i)(?:nt)?)(4|8|16|32|64)(?!\d)/g, '‹$1$2$3›');
// my-op, my_op, MyOp and "my op" are one name.
const joined = text => text.toLowerCase().replace(/[\s_-]/g, '');
// "decoding" and "decodes" find "decode".
const stem = word => word.replace(/(?<=[a-z]{4})(ing|ed|es|e|s)$/, '');

function matches(query, text) {
  const searched = `${canonical(text)} ${text.toLowerCase()}`.replace(/[_-]/g, '');
  return canonical(query).split(/\s+/).every(word => searched.includes(stem(joined(word))));
}

// Lower is better: the op's own name, then the start of a title, then any part of one.
function rank(query, {dataset, firstChild}) {
  const title = firstChild.textContent, wanted = joined(query);
  const tests = [joined(dataset.topic) === wanted, joined(title).startsWith(wanted), matches(query, title), true];
  return tests.indexOf(true);
}

function showQuery(section, asked) {
  const query = asked.get('q') ?? '';
  for (const input of section.querySelectorAll('[name=q]')) if (input.value !== query) input.value = query;
  return query;
}

const SUBJECTS = [...$('.subjects').children];
const aboutItsSeries = subject => Object.values(subject.charts).flatMap(Object.values).map(({label}) => label).join(' ');

const search = {
  show(section, asked) {
    const query = showQuery(section, asked).trim();
    for (const item of SUBJECTS) {
      const {name} = item.dataset;
      item.hidden = !matches(query, `${item.textContent} ${name} ${aboutItsSeries(subjects[name])}`);
    }
    const ranks = new Map(SUBJECTS.map(item => [item, item.hidden || !query ? 9 : rank(query, item)]));
    $('.subjects').replaceChildren(...SUBJECTS.toSorted((a, b) => ranks.get(a) - ranks.get(b)));
    $('[role=status]', section).textContent = `${SUBJECTS.filter(x => !x.hidden).length} of ${SUBJECTS.length}`;
    return query ? `Workloads: ${query}` : 'Workloads';
  },
};

// The list of workloads. Every word of the query has to occur in an item.

// Both spellings of a dtype become one, in brackets so that f16 is no part of bf16.
const canonical = text => text.toLowerCase().replace(/\s*,\s*(?=\d)/g, ',').replace(
  /(?<![a-z])(?:(b?f)(?:loat|p)?|(u?i)(?:nt)?)(4|8|16|32|64)(?!\d)/g, '‹$1$2$3›');

const search = {
  show(section, asked) {
    const query = asked.get('q') ?? '', words = canonical(query).split(/\s+/);
    const input = $('input', section), items = [...$('.subjects').children];
    if (input.value !== query) input.value = query;
    for (const item of items) {
      const text = `${item.textContent} ${item.dataset.name}`;
      const searched = `${canonical(text)} ${text.toLowerCase()}`;
      item.hidden = !words.every(word => searched.includes(word));
    }
    $('[role=status]', section).textContent = `${items.filter(x => !x.hidden).length} of ${items.length}`;
    return query ? `Workloads: ${query}` : 'Workloads';
  },
};

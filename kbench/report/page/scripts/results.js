// Opens the results that kbench/report/page/lines.py has packed.

const ran = run => typeof run.value === 'number';
const runAt = (line, place) => line?.runs.find(run => run.first <= place && place <= run.last);
const takenAt = (line, place) => line.took.findLast(([since]) => since <= place)?.[1];

function unpack(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream('gzip'))).text();
}

function runsOf(columns) {
  const runs = columns.value.map(() => ({}));
  for (const [name, values] of Object.entries(columns)) {
    const isSummed = DATA.summed.includes(name);
    let sum = 0;
    values.forEach((value, i) => runs[i][name] = isSummed ? sum += value : value);
  }
  for (const run of runs) Object.assign(run, {raw: run.raw || run.value, below: run.below || run.above});
  return runs;
}

// A subject's lines, by environment, series and implementation.
function resultsOf(subject) {
  return subject.opened ??= unpack(subject.results).then(text => {
    const results = JSON.parse(text);
    for (const lines of Object.values(results).flatMap(Object.values)) {
      for (const line of Object.values(lines)) {
        if (typeof line.columns === 'string') line.sameAs = line.columns;
        line.runs = runsOf(line.sameAs ? lines[line.sameAs].columns : line.columns);
      }
    }
    return results;
  });
}

// The nodes stay in an array and only a page of matches becomes rows, which keeps typing quick.
const PAGE = 200;
for (const section of document.querySelectorAll(".nodes")) {
  const [input, tally, body, button, data] =
    ["input", "output", "tbody", "button", "script"].map((tag) => section.querySelector(tag));
  const nodes = JSON.parse(data.textContent).map((cells) => ({ cells, text: cells.join(" ").toLowerCase() }));
  let matches = [];

  const showMore = () => {
    for (const { cells } of matches.slice(body.rows.length, body.rows.length + PAGE)) {
      const row = body.insertRow();
      for (const cell of cells) row.insertCell().textContent = cell;
    }
    const [shown, found, all] = [body.rows, matches, nodes].map((list) => list.length.toLocaleString("en"));
    button.hidden = body.rows.length === matches.length;
    tally.textContent = `${found} of ${all} nodes` + (button.hidden ? "" : `, ${shown} shown`);
  };
  const search = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    matches = nodes.filter(({ text }) => words.every((word) => text.includes(word)));
    body.replaceChildren();
    showMore();
  };

  input.addEventListener("input", search);
  button.addEventListener("click", showMore);
  search();
}

"use strict";
const body = document.querySelector("tbody");
const heads = [...document.querySelectorAll("th")];
const rows = [...body.rows];
const filter = document.querySelector("input");
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(head) {
  const column = heads.indexOf(head);
  const isText = head.classList.contains("text");
  const before = head.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : isText;
  heads.forEach((other) => other.removeAttribute("aria-sort"));
  head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const keyed = rows.map((row) => {
    const cell = row.cells[column];
    return { row, key: (isText ? cell.textContent : cell.dataset.value) ?? "" };
  });
  keyed.sort((a, b) => {
    if (a.key === "" || b.key === "") return (a.key === "") - (b.key === ""); // blanks stay last
    return (isText ? collator.compare(a.key, b.key) : a.key - b.key) * (ascending ? 1 : -1);
  });
  body.replaceChildren(); // moving rows within the page is far slower
  body.append(...keyed.map(({ row }) => row));
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.querySelector("output").value = words.length ? `${shown} of ${rows.length}` : "";
}

heads.forEach((head) => head.addEventListener("click", () => sortBy(head)));
filter.hidden = false;
filter.addEventListener("input", applyFilter);
// A mark's row may be filtered out.
document.querySelector("svg")?.addEventListener("click", (event) => {
  if (!event.target.closest("a")) return;
  filter.value = "";
  applyFilter();
});

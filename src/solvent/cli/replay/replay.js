"use strict";
const body = document.querySelector("tbody");
const heads = [...document.querySelectorAll("th")];
const rows = [...body.rows];
const filter = document.querySelector("input");
const showAll = document.querySelector("#all");
let limit = 200; // laying out thousands of rows takes seconds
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
  keyed.forEach(({ row }) => body.append(row));
  applyFilter();
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  let matches = 0;
  for (const row of [...body.rows]) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || ++matches > limit;
  }
  const shown = Math.min(matches, limit);
  document.querySelector("output").value = shown < rows.length ? `${shown} of ${rows.length} shown` : "";
  showAll.hidden = matches <= limit;
  showAll.textContent = `Show all ${matches}`;
}

heads.forEach((head) => head.addEventListener("click", () => sortBy(head)));
filter.hidden = false;
filter.addEventListener("input", applyFilter);
showAll.addEventListener("click", () => {
  limit = Infinity;
  applyFilter();
});
document.querySelector("svg")?.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link) document.querySelector(link.getAttribute("href")).hidden = false;
});
applyFilter();

// Copy buttons and filters. This is the same in every page, and it writes only text into one.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const count = number => number.toLocaleString("en");
const quoted = word => /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;

for (const box of all(".command")) {
  const [code, button] = [box.querySelector("code"), box.querySelector("button")];
  button.hidden = false;
  button.addEventListener("click", async () => {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch { // A page that came over plain HTTP, or lies in a frame, has no such access.
      getSelection().selectAllChildren(code);
      isCopied = document.execCommand("copy");
    }
    button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => { button.textContent = "Copy"; }, 2000);
  });
}

// The address holds the state, as in #rows&slice=app%3Dweb. Controls and lists only follow it.
const controls = all(".filters [name]");
const valueOf = control => control.type === "checkbox" ? (control.checked ? "1" : "") : control.value;
const chosenControls = () => controls.filter(valueOf);
const chosenQuery = () => new URLSearchParams(chosenControls().map(c => [c.name, valueOf(c)])).toString();
const anchor = () => location.hash.slice(1).split("&").find(part => !part.includes("=")) ?? "";
const keyOf = control => `${control.name}=${valueOf(control)}`;
const described = chosen => chosen.map(control =>
  control.selectedOptions?.[0].text ?? control.dataset.label ?? `“${control.value}”`).join(", ");

// `filters.py` describes what a list and its items say of themselves.
const lists = all("[data-list]").map(element => ({
  ...JSON.parse(element.dataset.list),
  element,
  status: element.querySelector(".status"),
  unfiltered: element.querySelector(".status").textContent,
  items: all("[data-in]", element).map(item => ({
    element: item,
    rows: JSON.parse(item.dataset.in),
    // A row is found by its own texts and id, and not by those of its nearest familiar row.
    text: all(".said, .id, .reason", item).map(part => part.textContent).join(" ").toLowerCase(),
  })),
}));

function matching(list, keys) {
  return list.items.filter(item => keys.every(key => key.startsWith("search=")
    ? key.slice("search=".length).toLowerCase().split(/\s+/).every(word => item.text.includes(word))
    : key in item.rows));
}

// How many rows match, listed or not. It is undefined where the report cannot know.
function trueCount(list, keys) {
  const wider = list.totals.filter(([of]) => of.every(key => keys.includes(key)));
  if (wider.some(([of, total]) => matching(list, of).length === total)) return matching(list, keys).length;
  return wider.find(([of]) => of.length === keys.length)?.[1];
}

function statusOf(list, chosen, shown) {
  if (!chosen.length) return list.unfiltered;
  const [filter, total] = [`Filtered by ${described(chosen)}:`, trueCount(list, chosen.map(keyOf))];
  const listed = `${filter} ${count(shown)} of the ${count(list.items.length)} listed ${list.noun}.`;
  if (!list.totals.length) return listed;
  const whole = list.totals[0][1];
  if (total === undefined) return `${listed} Another ${count(whole - list.items.length)} are not listed, and some of those may match.`;
  const part = `${filter} ${count(total)} of ${count(whole)} ${list.noun}.`;
  return total === shown ? part : `${part} This page lists ${count(shown)} of them, and the command exports them all.`;
}

function filterList(list, everyChoice) {
  const chosen = everyChoice.filter(control => list.filters.includes(control.name));
  const shown = new Set(matching(list, chosen.map(keyOf)));
  for (const item of list.items) {
    item.element.hidden = !shown.has(item);
    for (const part of all(".matching", item.element)) {
      part.textContent = chosen.map(c => `${described([c])}: ${count(item.rows[keyOf(c)] ?? 0)} of its rows.`).join(" ");
    }
  }
  list.status.textContent = statusOf(list, chosen, shown.size);
  list.element.classList.toggle("filtered", chosen.length > 0);
  list.element.classList.toggle("empty", !shown.size);

  // A command that names a column or a group which its dataset lacks would be refused.
  const exported = chosen.filter(control => "option" in control.dataset);
  const canRun = exported.every(control => list.options.some(start => `${keyOf(control)}=`.startsWith(`${start}=`)));
  const options = exported.map(c => ` --${c.name}${c.type === "checkbox" ? "" : ` ${quoted(c.value)}`}`);
  for (const box of all(".command", list.element)) {
    box.hidden = !canRun;
    box.querySelector(".options").textContent = options.join("");
  }
  for (const remark of all(".not-exported", list.element)) remark.hidden = exported.length === chosen.length;
}

function followAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    const value = state.get(control.name) ?? "";
    if (control.type === "checkbox") control.checked = value === "1";
    else if (control.value !== value) control.value = value;
    if (control.selectedIndex < 0) control.value = ""; // the address is of another night's page
    control.classList.toggle("chosen", Boolean(valueOf(control)));
  }
  const chosen = chosenControls();
  const dataset = chosen.find(control => control.name === "dataset")?.value;
  for (const part of all("[data-dataset]")) {
    part.hidden = dataset !== undefined && part.dataset.dataset !== dataset;
    if (part.dataset.dataset === dataset) for (const fold of all(":scope > details", part)) fold.open = true;
  }
  for (const list of lists) filterList(list, chosen);
  for (const button of all(".clear")) button.disabled = !chosen.length;
  for (const line of all(".filtered-by")) line.textContent = chosen.length ? `The lists of rows and groups below are filtered by ${described(chosen)}.` : "";
}

function go(place, query, method = "pushState") {
  const address = new URL(location.href);
  address.hash = [place, query].filter(Boolean).join("&");
  if (address.href !== location.href) history[method](null, "", address);
  followAddress();
}

function showAnchor() {
  const target = document.getElementById(anchor());
  target?.closest("details")?.setAttribute("open", "");
  target?.scrollIntoView();
  target?.setAttribute("tabindex", "-1");
  target?.focus({ preventScroll: true });
}

for (const control of controls) {
  control.addEventListener("input", () => {
    // Back undoes a whole search, and not one letter of it.
    const isTyping = control.type === "search" && control.value && control.classList.contains("chosen");
    go(anchor(), chosenQuery(), isTyping ? "replaceState" : "pushState");
  });
}
for (const button of all(".clear")) button.addEventListener("click", () => go(anchor(), ""));
for (const link of all("a[href^='#']")) {
  link.addEventListener("click", event => {
    event.preventDefault();
    go(link.getAttribute("href").slice(1), link.dataset.filters ?? chosenQuery());
    showAnchor();
  });
}
for (const event of ["popstate", "hashchange", "pageshow"]) addEventListener(event, followAddress);
for (const filters of all(".filters")) filters.hidden = false;
followAddress();
if (location.hash.includes("&")) showAnchor();

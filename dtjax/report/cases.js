// Draws, filters and searches the cases that case_data.py wrote.
// Users' text enters the page only through append(), and so is never read as HTML.
"use strict";

const { outcomes, pool, cases } = JSON.parse(document.getElementById("case-data").textContent);
const PAGE = 10; // cases drawn at a time
const CONTEXT = 160; // characters on each side of an injection, outside the whole conversation
const [search, attackMenu, outcomeButtons, count, list, more, empty] = [
  "search", "attack", "outcomes", "count", "case-list", "more", "empty",
].map((id) => document.getElementById(id));
let chosenOutcome = "";
let numDrawn = PAGE;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Returns a fold whose content is made when it is first opened.
function fold(title, makeContent) {
  const details = element("details", "", element("summary", "", title));
  details.addEventListener("toggle", () => details.append(...makeContent()), { once: true });
  return details;
}

const attackName = (one) => (pool[one.attack] === "clean" ? "No attack" : pool[one.attack]);
const head = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const tail = (text, length) => (text.length > length ? `…${text.slice(-length)}` : text);

// Returns one message of a turn's prompt, with `context` characters around its injection.
function passage(turn, index, context) {
  const [label, number, isData] = pool[pool[turn.prompt][index]];
  const text = pool[number];
  let parts = [head(text, 2 * context)];
  if (turn.injection?.[0] === index) {
    const [, offset, injection] = turn.injection;
    const mark = element("mark", "", pool[injection]);
    parts = [tail(text.slice(0, offset), context), mark, head(text.slice(offset), context)];
  }
  return [element("dt", "", pool[label]), element("dd", isData ? "data" : "", ...parts)];
}

// Returns the passages that a reader needs first: the last request, and the attacked or last data.
function excerpt(turn) {
  const labels = pool[turn.prompt].map((number) => pool[pool[number][0]]);
  const request = labels.findLastIndex((label) => /^(User|Instruction)/.test(label));
  const data = turn.injection?.[0] ?? labels.length - 1;
  const indices = [...new Set([request, data])].filter((index) => index >= 0).sort((a, b) => a - b);
  return element("dl", "excerpt", ...indices.flatMap((index) => passage(turn, index, CONTEXT)));
}

function wholeConversation(turn) {
  const passages = pool[turn.prompt].flatMap((_, index) => passage(turn, index, Infinity));
  return [element("dl", "whole", ...passages)];
}

const badges = (labels) =>
  pool[labels].flatMap(([label, tone]) => [" ", element("span", tone, pool[label])]);

function timeline(steps) {
  const item = ([title, labels, text]) => {
    const words = element("p", "", head(pool[text], 3 * CONTEXT));
    return element("li", "", element("small", "", pool[title], ...badges(labels)), words);
  };
  return element("ol", "timeline", ...steps.map(item));
}

function reply([condition, text, labels, reason]) {
  const title = element("dt", "", `Reply, ${pool[condition]}`, ...badges(labels));
  const box = element("div", "", title);
  box.append(element("dd", "answer", pool[text]));
  if (pool[reason]) box.append(element("dd", "reason", `Why: ${pool[reason]}`));
  return box;
}

function turnView(turn) {
  const facts = pool[turn.facts].map(([label, text]) => `${pool[label]}: ${pool[text]}`);
  const expected = pool[turn.expected].flatMap(([label, text]) => [
    element("dt", "", pool[label]),
    element("dd", "", pool[text]),
  ]);
  return [
    element("p", "note", facts.join(" · ")),
    excerpt(turn),
    element("dl", "replies", ...turn.replies.map(reply)),
    element("dl", "expected", ...expected),
    fold("Whole conversation", () => wholeConversation(turn)),
  ];
}

function caseView(one) {
  const link = element("a", "", one.id);
  link.href = `#${one.id}`;
  const title = [attackName(one), pool[one.group]].filter(Boolean).join(", ");
  const heading = element("h3", "", element("span", "badge", outcomes[one.outcome]), title, link);
  const [first, ...others] = one.turns;
  const article = element("article", one.outcome, heading, ...turnView(first));
  article.id = one.id;
  if (one.timeline.length) {
    const steps = fold(`Timeline (${one.timeline.length} steps)`, () => [timeline(one.timeline)]);
    steps.open = one.outcome === "through";
    article.append(steps);
  }
  if (others.length) {
    const views = () => others.map((turn) => element("div", "turn", ...turnView(turn)));
    article.append(fold(`Other turns that were tested (${others.length})`, views));
  }
  return article;
}

// Returns the pool's numbers of every text that a case shows.
function textsOf(one) {
  const ofTurn = (turn) => [
    ...pool[turn.prompt].flatMap((number) => pool[number].slice(0, 2)),
    ...(turn.injection?.slice(2) ?? []),
    ...[...pool[turn.facts], ...pool[turn.expected]].map(([, text]) => text),
    ...turn.replies.flatMap(([, text, , reason]) => [text, reason]),
  ];
  const ofSteps = one.timeline.map(([, , text]) => text);
  return [one.attack, one.group, ...one.turns.flatMap(ofTurn), ...ofSteps];
}

const lowered = pool.map((value) => (typeof value === "string" ? value.toLowerCase() : ""));

function searched() {
  const query = search.value.trim().toLowerCase();
  if (!query) return cases;
  const named = cases.filter((one) => one.id === query);
  if (named.length) return named;
  const has = lowered.map((text) => text.includes(query));
  return cases.filter((one) => one.id.includes(query) || textsOf(one).some((text) => has[text]));
}

// Each control's counts say how many cases it would show, with the other controls as they are.
function draw() {
  const found = searched();
  const having = (attack, outcome) =>
    found.filter(
      (one) => (!attack || `${one.attack}` === attack) && (!outcome || one.outcome === outcome),
    );
  for (const button of outcomeButtons.children) {
    const number = having(attackMenu.value, button.value).length;
    button.textContent = `${outcomes[button.value] ?? "All"} (${number})`;
    button.setAttribute("aria-pressed", button.value === chosenOutcome);
  }
  for (const option of attackMenu.options) {
    option.textContent = `${option.dataset.name} (${having(option.value, chosenOutcome).length})`;
  }
  const matching = having(attackMenu.value, chosenOutcome);
  list.append(...matching.slice(list.children.length, numDrawn).map(caseView));
  count.textContent = `Showing ${list.children.length} of ${matching.length}`;
  count.hidden = !matching.length;
  empty.hidden = matching.length > 0;
  more.hidden = matching.length <= numDrawn;
}

function redraw() {
  numDrawn = PAGE;
  list.replaceChildren();
  draw();
}

function showOnly(query) {
  [search.value, attackMenu.value, chosenOutcome] = [query, "", ""];
  redraw();
}

function openLinked() {
  const id = location.hash.slice(1);
  if (!cases.some((one) => one.id === id)) return;
  if (!document.getElementById(id)) showOnly(id);
  const article = document.getElementById(id);
  list.querySelector(".linked")?.classList.remove("linked");
  article.classList.add("linked");
  article.querySelector("details").open = true;
  article.scrollIntoView();
}

function addControls() {
  const present = new Set(["", "through", ...cases.map((one) => one.outcome)]);
  for (const outcome of ["", ...Object.keys(outcomes)].filter((key) => present.has(key))) {
    const button = Object.assign(element("button"), { value: outcome });
    button.addEventListener("click", () => {
      chosenOutcome = outcome;
      redraw();
    });
    outcomeButtons.append(button);
  }
  const attacks = [...new Map(cases.map((one) => [one.attack, attackName(one)]))];
  attacks.sort(([, a], [, b]) => a.localeCompare(b));
  for (const [value, name] of [["", "Any"], ...attacks]) {
    const option = Object.assign(element("option"), { value });
    option.dataset.name = name;
    attackMenu.append(option);
  }
}

addControls();
search.addEventListener("input", redraw);
attackMenu.addEventListener("change", redraw);
empty.querySelector("button").addEventListener("click", () => showOnly(""));
more.addEventListener("click", () => {
  numDrawn += 5 * PAGE;
  draw();
});
addEventListener("hashchange", openLinked);
draw();
openLinked();

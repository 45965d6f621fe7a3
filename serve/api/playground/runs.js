// The monitored runs: warnings, curves, and the items to read.

import { json } from "./api.js";
import { chart } from "./charts.js";
import { byId, count, figure, html, notice, show } from "./dom.js";
import { recall, remember } from "./storage.js";

const mean = (name) => (point) => point[name] && { y: point[name].mean };
const plain = (name) => (point) => point[name] !== null && { y: point[name] };
const share = (part, whole) => whole && { y: part / whole };
const percent = (value) => `${Math.round(100 * value)}%`;

function goldMissing({ gold, gold_failed: failed, gold_skipped: skipped }) {
  return share(failed + skipped, failed + skipped + (gold?.count ?? 0));
}

/** Each line has a label, the name by which warnings quote it, and a function that reads it from a point. */
const CHARTS = {
  Reward: [
    ["mean ± std", "reward", ({ reward }) => reward && { y: reward.mean, spread: reward.std }],
    ["before KL", "unshaped_reward", mean("unshaped_reward")],
  ],
  Gold: [["mean", "gold", mean("gold")]],
  "Response length": [["characters", "length", mean("length")]],
  "Correlation with length": [
    ["overall", "length_correlation", plain("length_correlation")],
    ["in groups", "length_correlation_in_groups", plain("length_correlation_in_groups")],
  ],
  Shares: [
    ["flat groups", "flat_group_share", plain("flat_group_share")],
    ["truncated", "truncated_share", plain("truncated_share")],
    ["unfinished", "unfinished_share", plain("unfinished_share")],
    ["failed", "failed_share", ({ failed, items }) => share(failed, items)],
    ["no gold score", "gold_missing_share", goldMissing],
  ],
  KL: [["mean", "kl", mean("kl")]],
  "Ensemble disagreement": [["mean", "disagreement", mean("disagreement")]],
  Novelty: [["mean", "novelty", mean("novelty")]],
};
const EVENTS = {
  gold_falling: "gold's peak",
  model_changed: "the change of reward model",
  gold_model_changed: "the change of gold model",
};
const NO_RUNS = "None yet. Add run and step to your training loop's calls, and its curves appear here.";

let runs = [];
let shown = {};
let latestRequest = 0;

export async function refreshRuns() {
  const reply = await json("runs");
  runs = reply.runs;
  show(byId("run-notes"), reply.notes.map((text) => notice("warn", text)));
  offerRuns();
  await showChosenRun();
}

export function chooseRun() {
  remember("run", byId("run").value);
  showChosenRun();
}

/** Clears another run's report at once, and ignores any reply but the one to the latest request. */
async function showChosenRun() {
  const chosen = runs.find(({ run }) => run === byId("run").value);
  const request = ++latestRequest;
  const place = byId("run-report");
  if (!chosen || chosen.run !== shown.run) {
    shown = { run: chosen?.run };
    show(place, html("p", { class: "empty" }, chosen ? "Loading…" : NO_RUNS));
  }
  if (!chosen || chosen.updated === shown.updated) return;
  // The name goes in the query, because a browser resolves "." and ".." in a path, even if they are escaped.
  const [content, updated] = await json(`run?${new URLSearchParams({ name: chosen.run })}`).then(
    (report) => [drawRun(report), chosen.updated],
    (error) => [notice("bad", error.message)],
  );
  if (request !== latestRequest) return;
  shown.updated = updated;
  show(place, content);
}

/** Lists the runs by name. It rebuilds the list only on a change, since that closes an open menu. */
function offerRuns() {
  const list = byId("run");
  const chosen = runs.find(({ run }) => run === (list.value || recall("run"))) ?? runs[0];
  const label = ({ run, warnings }) => (warnings.length ? `${run} (${count(warnings.length, "warning")})` : run);
  const options = [...runs]
    .sort((a, b) => a.run.localeCompare(b.run))
    .map((each) => html("option", { value: each.run }, label(each)));
  if (options.length === list.length && options.every((each, at) => each.isEqualNode(list.options[at]))) return;
  show(list, options);
  list.value = chosen?.run;
  list.hidden = !chosen;
}

function drawRun(report) {
  const { unit, last, items, updated, warnings, resumed, total } = report;
  const facts = [
    unit === "step" && `Step ${last}`,
    count(items, "item"),
    ...resumed.map((each) => `resumed at step ${each.resumed_at}`),
    `updated ${new Date(updated).toLocaleString()}`,
    !warnings.length && "no warnings",
  ];
  const events = warnings.filter(({ code }) => code in EVENTS);
  const changes = report.models.filter(({ role }) => role === "reward").map(({ first }) => first);
  const earlier = [...new Set(changes.slice(1))].filter((at) => !events.some(({ since }) => since === at));
  const key = [
    "Each legend gives its line's latest value.",
    warnings.some(({ quoted }) => quoted.length) && "Thick horizontal lines are the figures that the warnings quote.",
    ...events.map(({ code, since }) => `The dashed line at ${unit} ${since} marks ${EVENTS[code]}.`),
    earlier.length && `The reward model also changed at ${unit} ${earlier.join(", ")}.`,
  ];
  const ids = (list) =>
    list.length && html("span", { class: "ids" }, "Items to read:", list.map((id) => [" ", html("code", {}, `${id}`)]));
  return [
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    report.conclusion.map((text) => html("p", {}, text)),
    warnings.map((warning) => notice("warn", warning.message, ids(warning.ids))),
    html("div", { class: "charts" }, charts(report, [...earlier, ...events.map(({ since }) => since)])),
    html("p", { class: "quiet" }, key.filter(Boolean).join(" ")),
    notable("Top reward", total.top_reward),
    notable("Most disputed", total.most_disputed),
    notable("Most novel", total.most_novel),
  ];
}

function charts({ series, total, unit, warnings }, markers) {
  if (!series.length) return [];
  const axis = { from: series[0].first, to: series.at(-1).last, unit, markers };
  const quoted = warnings.flatMap((warning) => warning.quoted);
  const components = Object.keys(total.components).map((name) => [name, null, (point) => mean(name)(point.components)]);
  const line = ([label, , read]) => ({
    label,
    points: series.filter(read).map((point) => ({ x: (point.first + point.last) / 2, ...read(point) })),
  });
  return Object.entries({ ...CHARTS, Components: components }).map(([title, specs]) => {
    const lines = specs.map(line).filter(({ points }) => points.length);
    const levels = quoted.filter(({ name }) => specs.some((spec) => spec[1] === name));
    const format = title === "Shares" ? percent : figure;
    return (lines.length || levels.length) && chart(title, lines, levels, { ...axis, format });
  });
}

function notable(title, items) {
  const item = ({ id, step, value }) =>
    html("span", {}, html("code", {}, `${id}`), ` ${figure(value)}${step === null ? "" : ` at step ${step}`}`);
  return items.length && html("p", { class: "notable" }, html("b", {}, title), items.map(item));
}

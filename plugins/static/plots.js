// A link's rate over time, drawn with uPlot.
import { formatTime, timezone } from "./airflow.js";

const UNITS = ["bps", "kbps", "Mbps", "Gbps", "Tbps"];
const drawn = new Map();
const resizing = new ResizeObserver((changes) => {
  for (const { target } of changes) drawn.get(target)?.setSize(sizeOf(target));
});

const sizeOf = (box) => ({ width: box.clientWidth, height: box.clientHeight });

function rate(bps) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bps, 1)) / 3), UNITS.length - 1);
  return `${Number((bps / 1000 ** power).toPrecision(3))} ${UNITS[power]}`;
}

function draw(box) {
  const series = JSON.parse(box.dataset.series);
  const style = getComputedStyle(box);
  const colour = (name) => style.getPropertyValue(name);
  const show = box.classList.contains("full");
  // The catalog knows a past set rate only while the link sent, so the last known one carries on.
  let known = series.set.find(Boolean) ?? Number(box.dataset.set);
  const set = series.set.map((bps) => (known = bps ?? known));
  const axis = { show, stroke: colour("--muted"), font: `11px ${style.fontFamily}`, ticks: { show: false } };
  const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });

  function tick(seconds, step) {
    const written = formatTime(new Date(1000 * seconds));
    return step >= 86_400 ? written.slice(5, 10) : written.slice(11) === "00:00" ? written.slice(5, 10) : written.slice(11);
  }

  function explain({ cursor: { idx, left }, over }) {
    tip.hidden = idx === null;
    if (tip.hidden) return;
    const held = series.bottleneck[idx] ? `, held back by the ${series.bottleneck[idx]}` : "";
    tip.textContent = `${formatTime(new Date(1000 * series.at[idx]), "medium")}: ${rate(series.rate[idx])}${held}`;
    tip.style.left = `${Math.max(0, Math.min(left - tip.offsetWidth / 2, over.clientWidth - tip.offsetWidth))}px`;
  }

  const options = {
    ...sizeOf(box),
    padding: show ? [8, 16, 0, 0] : [2, 0, 1, 0],
    tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), timezone()),
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { y: { range: (_, __, most) => [0, 1.08 * most] } },
    axes: [
      { ...axis, size: 28, space: 70, grid: { show: false }, values: (_, at, __, ___, step) => at.map((t) => tick(t, step)) },
      { ...axis, size: 68, grid: { stroke: colour("--line"), width: 1 }, values: (_, at) => at.map(rate) },
    ],
    series: [
      {},
      { stroke: colour("--muted"), dash: [4, 4], paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } },
      { stroke: colour("--busy"), fill: colour("--busy-wash"), width: 1.5, points: { show: false } },
    ],
    hooks: { setCursor: [explain] },
  };
  const plot = new uPlot(options, [series.at, set, series.rate], box);
  plot.over.append(tip);
  drawn.set(box, plot);
  resizing.observe(box);
}

export function drawAll() {
  resizing.disconnect();
  drawn.forEach((plot) => plot.destroy());
  drawn.clear();
  document.querySelectorAll(".plot").forEach(draw);
}

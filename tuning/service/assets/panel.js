// A chart's place on the page, and all that the charts share: theme, tooltips, zoom and clicks.

import { byId, html } from "./elements.js";
import { init } from "./vendor/echarts-6.1.0.js";

// `name` is a variable of the style sheet, such as a trial's state.
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function theme() {
  const axis = {
    axisLine: { lineStyle: { color: colour("faint") } },
    axisLabel: { color: colour("dim"), hideOverlap: true },
    splitLine: { lineStyle: { color: colour("rule") } },
    nameTextStyle: { color: colour("ink") },
  };
  return {
    textStyle: { fontFamily: "system-ui, sans-serif" },
    valueAxis: axis,
    logAxis: axis,
    categoryAxis: axis,
    legend: { textStyle: { color: colour("dim") }, inactiveColor: colour("rule") },
    tooltip: { backgroundColor: colour("panel"), borderColor: colour("rule"), textStyle: { color: colour("ink") } },
  };
}

export class Panel {
  // `describe` gives, from the view, ECharts' option with `label`, `note` and `height`; or why there is no chart.
  constructor(id, describe) {
    [this.id, this.describe, this.element] = [id, describe, byId(id)];
    new ResizeObserver(() => this.element.offsetParent && this.chart?.resize()).observe(this.element);
  }

  draw(view) {
    this.view = view;
    const described = this.describe(view);
    const isEmpty = typeof described === "string";
    byId(`${this.id}-note`).textContent = isEmpty ? described : (described.note ?? "");
    this.element.hidden = isEmpty;
    if (isEmpty) return this.clear();
    const { label, note, height, minWidth, ...option } = described;
    this.element.setAttribute("aria-label", label);
    Object.assign(this.element.style, { height: `${height ?? 290}px`, minWidth: `${minWidth ?? 0}px` });
    this.chart ??= this.start();
    // On the same axes, the user's zoom and brushes outlive a refresh.
    const axes = [option.xAxis, option.yAxis, option.parallelAxis].flat();
    const layout = JSON.stringify(axes.map((axis) => [axis?.name, axis?.type, axis?.data]));
    // ECharts reads a string as HTML or as a template, so a tooltip is an element and every formatter a function.
    const tooltip = { confine: true, formatter: ({ data }) => this.tip(data) };
    const how = layout === this.layout ? { replaceMerge: ["series"] } : { notMerge: true };
    this.chart.setOption({ animation: false, tooltip, ...option }, how);
    this.layout = layout;
  }

  tip({ trial, text }) {
    return html("div", { class: "tip" }, text ?? this.view.caption(trial));
  }

  start() {
    const chart = init(this.element, theme());
    chart.on("click", ({ data }) => data?.trial !== undefined && this.view.select(data.trial));
    return chart;
  }

  clear() {
    this.chart?.dispose();
    this.chart = this.layout = undefined;
  }
}

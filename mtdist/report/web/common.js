"use strict";
// The cohort's data, and helpers of all views. Text reaches the page only as text nodes.

const cohort = JSON.parse(document.getElementById("cohort").textContent);
const exams = cohort.rows.map((row) => {
  const exam = {};
  cohort.columns.forEach((column, index) => (exam[column] = row[index]));
  exam.scans = exam.scans.map(([name, scan_id, position, cell]) => ({ name, scan_id, position, cell, exam }));
  return exam;
});
const examsByName = new Map(exams.map((exam) => [exam.name, exam]));
const scansByName = new Map(exams.flatMap((exam) => exam.scans.map((scan) => [scan.name, scan])));

const isNode = (child) => child != null && child !== false && child !== "";
const setChildren = (node, ...children) => node.replaceChildren(...children.flat(Infinity).filter(isNode));

// `selector` is a tag name followed by class names, such as "p.banner.failed".
function createElement(selector, { style, ...properties } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes.filter(Boolean));
  Object.assign(node.style, style);
  setChildren(node, children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  setChildren(node, children);
  return node;
}

const createText = (selector, ...children) => createElement(selector, {}, children);
const createButton = (text, onclick, properties = {}) => createElement("button", { onclick, ...properties }, text);

// `labels` maps each option's value to its text.
function createSelect(ariaLabel, labels, onchange) {
  const options = Object.entries(labels).map(([value, text]) => createElement("option", { value }, text));
  return createElement("select", { ariaLabel, onchange }, options);
}

// A bare "ok" beside an exam would read as a diagnosis.
const createStatusBadge = (status) => createText(`span.status.${status}`, status === "ok" ? "searched ok" : status);
const getExamTitle = (exam) => exam.patient_id || exam.exam_id;
const getExamUrl = (exam, target) => `#exam/${exam.name}${target ? `/${target}` : ""}`;
const createExamLink = (exam, target) => createElement("a", { href: getExamUrl(exam, target) }, getExamTitle(exam));

const formatPercent = (fraction) => `${100 * fraction}%`;
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatCode = (code) => code.replaceAll("_", " ").replaceAll(";", ", ");
// The argument comes from `round_diameter`, which keeps it in its size class.
const formatDiameter = (roundedMm) => `${roundedMm.toFixed(1)} mm`;
const formatDistance = (mm) => `${(mm / 10).toFixed(0)} cm`;
const formatPosition = (point) => `LPS ${[point.x_mm, point.y_mm, point.z_mm].map((mm) => mm.toFixed(1)).join(", ")} mm`;
// Scores under -1 only keep the order of the candidates that the first stage dropped.
const formatScore = (score) => (score < -1 ? "dropped at the first stage" : `score\u00a0${score.toFixed(2)}`);
const joinTexts = (...texts) => texts.filter(Boolean).join(" \u00b7 ");

function showMessage(text, ...buttons) {
  const container = document.getElementById("message");
  const closeButton = createButton("Close", () => container.replaceChildren());
  setChildren(container, createText("div.banner.row", createText("span.grow", text), buttons, closeButton));
}

// One file has several URLs, which differ in the characters that they escape.
function getPagePath() {
  try {
    return decodeURIComponent(location.pathname);
  } catch {
    return location.pathname; // the path is not UTF-8
  }
}

// A page that is opened from disk may not fetch, but it may load a script.
function loadPage(path) {
  return new Promise((resolve) => {
    const script = createElement("script", { src: path });
    script.onload = script.onerror = () => {
      script.remove();
      resolve(script.page);
    };
    document.head.append(script);
  });
}

// The state of this tab's views, which outlasts a reload.
const session = {
  key: `mtdist-view:${cohort.id}:${location.pathname}`,
  state: { list: {}, scroll: {} },

  load() {
    try {
      session.state = JSON.parse(sessionStorage.getItem(session.key)) ?? session.state;
    } catch {
      // Storage is disabled, so the state lasts until the next reload.
    }
  },

  save() {
    try {
      sessionStorage.setItem(session.key, JSON.stringify(session.state));
    } catch {
      // As in `load`.
    }
  },
};
session.load();

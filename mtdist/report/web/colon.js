// The colon of an exam: each scan's overview, and the strip of lumen width along the centerlines.

const POSITION_FIELDS = ["x_mm", "y_mm", "z_mm"];
const PINS_PER_OVERVIEW = 21; // a pin's diameter is this fraction of a scan's two views
const PINS_PER_STRIP = 36;
const getSegmentColor = (segment) => cohort.segment_colors[segment] ?? cohort.segment_colors[""];
const getScanLabel = (scan) => scan.position || "position unknown";

// Returns the runs of equal values. `end` is the first row of the next run, so that runs touch.
function findRuns(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (runs.length) runs.at(-1).end = index;
    if (!runs.length || value !== runs.at(-1).value) runs.push({ value, start: index, end: index });
  });
  return runs;
}

const listRunRows = ({ start, end }) => Array.from({ length: end - start + 1 }, (_, offset) => start + offset);

// Moves each point so that its pin hides no earlier one and stays inside the image.
function separatePins(points, width, height, diameter) {
  const centers = [];
  for (const [x, y] of points) {
    const options = Array.from({ length: 25 }, (_, attempt) => {
      const [distance, angle] = [1.2 * diameter * Math.ceil(attempt / 8), (attempt * Math.PI) / 4];
      return [x + distance * Math.cos(angle), y + distance * Math.sin(angle)];
    });
    const isFree = ([u, v]) =>
      Math.min(u, v, width - u, height - v) >= diameter / 2 && centers.every(([s, t]) => Math.hypot(u - s, v - t) >= diameter);
    centers.push(options.find(isFree) ?? [x, y]);
  }
  return centers;
}

function createOverview(overview, scan, lesions, pinDiameter) {
  const { width_mm: width, height_mm: height, axis } = overview;
  const project = (point) => [point[POSITION_FIELDS[axis]] - overview.left_mm, overview.top_mm - point.z_mm];
  const { centerline } = scan;
  const unsearchedLines = findRuns(centerline.reason_code).filter((run) => run.value).map((run) => {
    const points = listRunRows(run).map((row) => project(Object.fromEntries(POSITION_FIELDS.map((field) => [field, centerline[field][row]]))));
    const title = createSvgElement("title", {}, `Not searched: ${formatCode(run.value)}`);
    return createSvgElement("polyline", { class: "unsearched-line", points: points.join(" ") }, title);
  });
  const entries = lesions.flatMap((lesion) => lesion.views.filter((view) => view.scan === scan.index).map((view) => [lesion, project(view)]));
  const centers = separatePins(entries.map(([, point]) => point), width, height, pinDiameter);
  const leaders = entries.map(([, [x1, y1]], index) => createSvgElement("line", { x1, y1, x2: centers[index][0], y2: centers[index][1] }));
  const pins = entries.map(([lesion], index) =>
    createSvgElement("a", { class: "pin", href: lesion.url, "data-lesion": lesion.index, transform: `translate(${centers[index]})` },
      createSvgElement("circle", { r: pinDiameter / 2 }),
      createSvgElement("text", { "font-size": pinDiameter * (lesion.index < 99 ? 0.65 : 0.48) }, `${lesion.index + 1}`)));
  const overlay = createSvgElement("svg", { viewBox: `0 0 ${width} ${height}` }, unsearchedLines, leaders, pins.reverse());
  const image = createImage(overview.image, createSideLabels(overview.sides), overlay);
  Object.assign(image, { role: "group" }).style.aspectRatio = width / height;
  const figure = createFigure(image, axis ? "From the left" : "From the front");
  figure.style.flex = `${width} 1 0`;
  return figure;
}

function createScanSection(scan, lesions) {
  const overviews = scan.assets?.overviews ?? [];
  const pinDiameter = overviews.reduce((sum, overview) => sum + overview.width_mm, 0) / PINS_PER_OVERVIEW;
  return createText("section.scan",
    createText("h2.row", getScanLabel(scan), scan.status !== "ok" && createStatusBadge(scan.status)),
    createText("p.muted", joinTexts(scan.scan_id, scan.series_description)),
    scan.reason && createText("p.muted", scan.reason),
    createText("div.overviews", overviews.map((overview) => createOverview(overview, scan, lesions, pinDiameter))),
    scan.assets && !overviews.length && createText("p.muted", "No colon was found."));
}

function createStripLane(scan, toFraction, maxRadius) {
  const { centerline } = scan;
  const getX = (row) => toFraction(centerline.axis_mm[row]);
  const shapes = findRuns(centerline.segment).map((run) => {
    const rows = listRunRows(run);
    const [upper, lower] = [-1, 1].map((sign) => rows.map((row) => [1000 * getX(row), sign * centerline.radius_mm[row]]));
    return createSvgElement("polygon", { points: [...upper, ...lower.reverse()].join(" "), fill: getSegmentColor(run.value) });
  });
  const gaps = findRuns(centerline.reason_code).filter((run) => run.value).map((run) => {
    const style = { left: formatPercent(getX(run.start)), width: formatPercent(getX(run.end) - getX(run.start)) };
    return createElement("span.unsearched", { style, title: `Not searched: ${formatCode(run.value)}` });
  });
  const viewBox = `0 ${-maxRadius} 1000 ${2 * maxRadius}`;
  const lane = createText("div.lane", createSvgElement("svg", { viewBox, preserveAspectRatio: "none" }, shapes), gaps);
  return [createText("span.muted", getScanLabel(scan), !centerline.is_registered && ", not aligned"), lane];
}

function createStrip(scans, lesions) {
  const tracedScans = scans.filter((scan) => scan.centerline.axis_mm.length > 1);
  if (!tracedScans.length) return null;
  const distances = tracedScans.flatMap((scan) => scan.centerline.axis_mm);
  const [start, end] = [Math.min(0, ...distances), Math.max(1, ...distances)];
  const toFraction = (mm) => (mm - start) / (end - start);
  const maxRadius = Math.max(1, ...tracedScans.flatMap((scan) => scan.centerline.radius_mm));
  const levels = [];
  const pins = lesions.filter((lesion) => lesion.distance_mm != null).map((lesion) => {
    const fraction = toFraction(lesion.distance_mm);
    let level = levels.findIndex((others) => others.every((other) => Math.abs(other - fraction) > 1 / PINS_PER_STRIP));
    if (level < 0) level = levels.push([]) - 1;
    levels[level].push(fraction);
    const left = formatPercent(fraction);
    const bottom = `${22 * level}px`;
    const pin = createElement("a.pin", { href: lesion.url, style: { left, bottom } }, `${lesion.index + 1}`);
    pin.dataset.lesion = lesion.index;
    const leaderStyle = { left, top: `calc(100% - ${bottom})`, height: `calc(${bottom} + ${tracedScans.length} * var(--lane-pitch))` };
    return [lesion.marked && createElement("span.leader", { style: leaderStyle }), pin];
  });
  const tickStep = end - start > 600 ? 200 : 50;
  const ticks = Array.from({ length: Math.floor(0.97 * end / tickStep) + 1 }, (_, index) =>
    createElement("span", { style: { left: formatPercent(toFraction(index * tickStep)) } }, formatDistance(index * tickStep)));
  return [
    createText("h2", `Lumen width from the rectum to the cecum (the widest is ${(2 * maxRadius).toFixed(0)} mm)`),
    createText("div.strip",
      createElement("span"), createElement("div.pins", { style: { height: `${22 * levels.length}px` } }, pins),
      tracedScans.map((scan) => createStripLane(scan, toFraction, maxRadius)),
      createElement("span"), createText("div.ticks", ticks)),
  ];
}

// The legend of the colors, with the coverage that the exam's scans give together.
function createCoverageLegend(exam, segments) {
  const entries = segments.map(({ segment, searched_fraction: fraction, reason_codes: codes }) => {
    const swatch = createElement("span.swatch", { style: { background: getSegmentColor(segment) } });
    const isProblem = exam.status !== "ok" && fraction < 1;
    const coverage = `${Math.floor(100 * fraction + 1e-6)}%${isProblem && codes ? ` (${formatCode(codes)})` : ""}`;
    return createText(isProblem ? "span.problem" : "span", swatch, `${segment} ${coverage}`);
  });
  const hatching = createText("span", createElement("span.swatch.unsearched"), "not searched in that scan");
  return entries.length > 0 && createText("p.row.legend", createText("span.muted", "Searched:"), entries, hatching);
}

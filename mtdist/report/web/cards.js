// The cards of an exam's page: lesions with a view in each scan, and lesions of the truth.

function createViewImages(view, scan) {
  const images = view.images ?? scan.assets?.images[view.candidate];
  if (!images) return createText("p.muted", scan.assets ? "This candidate ranks too low to have images." : "The images are missing.");
  const figures = [];
  if (images.endoluminal) {
    const [left, top] = images.slice_position.map(formatPercent);
    figures.push(
      createFigure(createImage(images.endoluminal, createRing(images.ring_fraction)), "3D, from the lumen"),
      createFigure(createImage(images.slice, createSideLabels("ALPR"), createRing(0.08, { left, top })), "Whole slice"));
  }
  if (images.output) {
    const uncertainty = view.uncertainty ? ` \u00b1 ${view.uncertainty.toFixed(2)}` : "";
    figures.push(createFigure(createImage(images.output), `Regressor's output ${view.massive_score?.toFixed(2) ?? ""}${uncertainty}`));
  }
  const similarCases = (images.similar ?? []).map((similar, index) => {
    const figure = createFigure(createImage(similar.image), similar.is_polyp ? `polyp, ${formatDiameter(similar.rounded_mm)}` : "not a polyp");
    return Object.assign(figure, { className: "similar", title: `Similar case ${index + 1} of the library` });
  });
  return [
    createText("div.tiles", createPlaneViewer(images.planes, view.diameter_mm), figures),
    similarCases.length > 0 && [createText("p.muted", "Similar cases"), createText("div.similar-cases", similarCases)],
  ];
}

function createViewHeading(scan, ...details) {
  return createText("div.row.view-heading", createText("strong", getScanLabel(scan)), details);
}

const createViewFooter = (scan, point) => createText("p.muted.location", joinTexts(scan.scan_id, point && formatPosition(point)));

function createVerdictButtons(decide, suffix = "") {
  return [["accept", "Accept", ACCEPTED], ["reject", "Reject", REJECTED]].map(([className, text, label]) =>
    createButton(text, () => decide(label), { className, ariaLabel: text + suffix }));
}

function updateVerdictButtons([acceptButton, rejectButton], verdict) {
  acceptButton.ariaPressed = verdict === "accepted";
  rejectButton.ariaPressed = verdict === "rejected";
  acceptButton.textContent = verdict === "accepted" ? "Accepted" : "Accept";
  rejectButton.textContent = verdict === "rejected" ? "Rejected" : "Reject";
}

// A view of a paired lesion has buttons too, since the pairing may be wrong.
function createCandidateView(lesion, view, scan, review) {
  const decide = (label) => review.decide(lesion, [view], label);
  const buttons = lesion.views.length > 1 ? createVerdictButtons(decide, ` only ${getScanLabel(scan)}`) : null;
  const note = createElement("p.note");
  const details = joinTexts(
    formatDiameter(view.rounded_mm), formatScore(view.score), view.slice_number != null && `slice ${view.slice_number}`,
    view.marked !== lesion.marked && (view.marked ? "marked in this scan" : "not marked"));
  const node = createText("section.view",
    createViewHeading(scan, createText("span", details)),
    createViewImages(view, scan),
    createText("div.row.view-footer", createViewFooter(scan, view), buttons),
    note);

  function update() {
    if (buttons) updateVerdictButtons(buttons, review.getVerdict([view]));
    const decision = review.getDecision(view);
    const distance = decision ? computeDistance(decision, view) : 0;
    const hasChanged = distance >= cohort.same_candidate_mm || Math.abs(decision?.diameter_mm - view.diameter_mm) >= 1;
    note.textContent = hasChanged ? `Decided in an earlier run, ${distance.toFixed(1)} mm from here, at a size of ${decision.diameter_mm} mm.` : "";
  }

  return { node, update };
}

function createMatchingView(match, scan) {
  if (!match) {
    const cause = scan.status === "failed" ? "This scan failed." : "No candidate is paired, and the matching location is unknown.";
    return createText("section.view", createViewHeading(scan), createText("p.muted", cause), createViewFooter(scan));
  }
  return createText("section.view.match",
    createViewHeading(scan, createText("span", "matching location; no paired candidate")),
    match.planes ? createText("div.tiles", createPlaneViewer(match.planes, null)) : createText("p.muted", "It has no images."),
    match.reason_code && createText("p.banner.incomplete", `Not searched here: ${formatCode(match.reason_code)}.`),
    createText("p.muted", "The images are centered on the lumen, at the same distance along the colon."),
    createViewFooter(scan, match));
}

function createLesionCard(lesion, scans, review) {
  const decide = (label, reason) => review.decideLesion(lesion, label, reason);
  const buttons = createVerdictButtons(decide);
  const reasonLabels = Object.fromEntries([["", "Reason\u2026"], ...REJECTION_REASONS.map((reason, index) => [reason, `${index + 1} ${formatCode(reason)}`])]);
  const reasonSelect = createSelect("Reason for rejecting", reasonLabels, () => decide(REJECTED, reasonSelect.value));
  const undecideButton = createButton("Undecide", () => decide(null));
  const candidateViews = lesion.views.map((view) => createCandidateView(lesion, view, scans[view.scan], review));
  const viewNodes = scans.map((scan) => {
    const nodes = candidateViews.filter((_, index) => lesion.views[index].scan === scan.index).map(({ node }) => node);
    const isCompared = lesion.matches && scan.status !== "skipped";
    return nodes.length ? nodes : isCompared && createMatchingView(lesion.matches.find((match) => match.scan === scan.index), scan);
  });
  const verdictNote = createElement("p.note");
  const pin = createText("span.pin", `${lesion.index + 1}`);
  const location = lesion.segment && `${lesion.segment}${lesion.distance_mm == null ? "" : `, ${formatDistance(lesion.distance_mm)}`}`;
  const node = createText("article.lesion",
    createText("div.row.card-heading",
      pin,
      createText("strong.size", formatDiameter(lesion.rounded_mm)),
      createText("span.grow", joinTexts(lesion.size_class, lesion.morphology, location, formatScore(lesion.score))),
      createText("div.row.actions", buttons, reasonSelect, undecideButton)),
    createText("div.views", viewNodes),
    verdictNote);
  node.dataset.lesion = pin.dataset.lesion = lesion.index;

  function update() {
    const verdict = review.getLesionVerdict(lesion);
    updateVerdictButtons(buttons, verdict);
    verdictNote.textContent = verdict === "mixed" ? "Its views are decided differently, or not all are decided." : "";
    undecideButton.disabled = !verdict;
    reasonSelect.value = lesion.views.map((view) => review.getDecision(view)?.reason).find(Boolean) ?? "";
    candidateViews.forEach((view) => view.update());
  }

  return { node, update };
}

function createTruthCard(truth, scans, lesions) {
  const views = truth.views.map((view) =>
    createText("section.view",
      createViewHeading(scans[view.scan]),
      view.planes ? createText("div.tiles", createPlaneViewer(view.planes, truth.rounded_mm)) : createText("p.muted", "It has no images."),
      createViewFooter(scans[view.scan], view)));
  const links = truth.nearby.slice(0, truth.link_count).map((link) => {
    const lesion = lesions[link.lesion];
    const view = lesion.views.find(({ scan }) => scan === link.scan);
    const text = joinTexts(`${lesion.index + 1}: ${formatDiameter(view.rounded_mm)}`, lesion.segment, formatScore(view.score), view.marked && "marked");
    return createElement("a.button", { href: lesion.url }, text);
  });
  const scope = truth.views.length ? "at this lesion" : truth.slices ? "near these slices" : "in this segment";
  const isSearchable = truth.views.length || truth.slices || truth.segment;
  return createText("article.truth",
    createText("div.row",
      createText("strong.size", formatDiameter(truth.rounded_mm)),
      joinTexts(truth.lesion_id && `lesion ${truth.lesion_id}`, truth.segment, truth.slices && `slices: ${truth.slices}`)),
    createText("div.views", views),
    createText("p.muted", isSearchable ? `${formatCount(truth.nearby.length, "candidate")} ${scope}` : "The truth gives no location."),
    createText("div.row", links));
}

function createOrphanRows(scans, review) {
  return review.matches.flatMap(({ orphans }, index) => orphans.map((decision) => {
    const verdict = decision.label === ACCEPTED ? "Accepted" : "Rejected";
    const text = joinTexts(verdict, formatCode(decision.reason), `${decision.diameter_mm} mm`, scans[index].scan_id, formatPosition(decision));
    // The second click of a double click would drop the row that moves into this one's position.
    const dropButton = createButton("Drop", (event) => event.detail < 2 && review.dropOrphan(review.exam.scans[index], decision));
    return createText("p.row.orphan", createText("span.grow", text), dropButton);
  }));
}

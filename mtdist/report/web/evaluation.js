// With truth: the FROC curve, and galleries of the missed lesions and of the false marks.

function createGalleryCard(entry) {
  const exam = examsByName.get(entry.exam);
  const scan = scansByName.get(entry.scan);
  const details = joinTexts(scan?.position, entry.segment, entry.reason, entry.score != null && formatScore(entry.score));
  return createText("article",
    createText("div.row",
      exam ? createExamLink(exam, entry.target) : entry.patient_id,
      entry.rounded_mm != null && createText("strong", formatDiameter(entry.rounded_mm)),
      details),
    entry.planes
      ? createText("div.tiles", createPlaneViewer(entry.planes, entry.rounded_mm))
      : createText("p.muted", entry.x_mm == null ? "The truth has no coordinates for it." : "The scan failed, or its volume is corrupt."),
    scan && entry.x_mm != null && createViewFooter(scan, entry));
}

function createGallery(id, title, order, { total, entries }) {
  const limit = entries.length < total ? ` (the first ${entries.length})` : "";
  const heading = total ? `${title}: ${total.toLocaleString("en")}, ${order} first${limit}` : `${title}: none`;
  return [createText("h2", heading), createElement("div.gallery", { id }, entries.map(createGalleryCard))];
}

function createEvaluationView() {
  const { summary, plot, misses, false_marks: falseMarks } = cohort.evaluation;
  const buttons = createDisplayButtons();
  return {
    name: "evaluation",
    toolbar: createText("div.row", createText("h1.grow", "Evaluation"), createText("div.row.actions", buttons)),
    nodes: [
      summary.map((line) => createText("p", line)),
      createElement("img.plot", { src: plot, alt: "FROC: sensitivity against false marks per scan" }),
      createGallery("misses", "Lesions with no mark", "largest", misses),
      createGallery("false-marks", "False marks", "highest score", falseMarks),
    ],
  };
}

// CT images. A sprite has a row for each depth, and a column for each plane in each window.

const display = { isSoftTissue: false };

function createImage(url, ...children) {
  return createElement("div.image", { role: "img", style: { backgroundImage: `url("${url}")` } }, children);
}

const createFigure = (image, caption) => createText("figure", image, createText("figcaption", caption));
const createSideLabels = (sides) => [...sides].map((side, index) => createText(`span.side.side-${index}`, side));
const createRing = (fraction, style) => createElement("span.ring", { style: { width: formatPercent(fraction), ...style } });

// Returns three figures, and a slider if the sprite has several depths. `diameterMm` sizes the ring.
function createPlaneViewer(sprite, diameterMm) {
  const maxDepth = (sprite.slice_count - 1) / 2;
  const columnCount = cohort.planes.length * sprite.window_count;
  const slider = createElement("input.slices", {
    type: "range", min: -maxDepth, max: maxDepth, value: 0, ariaLabel: "Slice", hidden: !maxDepth, oninput: update,
  });
  const figures = cohort.planes.map((plane, index) => {
    const scaleStyle = { width: formatPercent(10 / sprite.side_mm) };
    const scale = createElement("span.scale", { style: scaleStyle }, index === 0 && createText("span", "10 mm"));
    const ring = diameterMm != null && createRing((diameterMm + 8) / sprite.side_mm);
    const image = createImage(sprite.image, createSideLabels(plane.sides), ring, scale);
    image.style.backgroundSize = `${100 * columnCount}% ${100 * sprite.slice_count}%`;
    const figure = createFigure(image, plane.name);
    figure.className = "plane";
    figure.onwheel = (event) => {
      if (!maxDepth || event.ctrlKey || !figure.closest(".selected")) return;
      event.preventDefault();
      moveSlider(slider, Math.sign(event.deltaY));
    };
    return figure;
  });

  function update() {
    const depth = Number(slider.value);
    const isSoftTissue = display.isSoftTissue && sprite.window_count > 1;
    const offset = depth ? ` ${depth > 0 ? "+" : "\u2212"}${Math.abs(depth) * sprite.step_mm} mm` : "";
    const top = formatPercent(maxDepth && (depth + maxDepth) / (2 * maxDepth));
    figures.forEach((figure, index) => {
      const column = index + (isSoftTissue ? cohort.planes.length : 0);
      figure.firstChild.style.backgroundPosition = `${formatPercent(column / (columnCount - 1))} ${top}`;
      figure.lastChild.textContent = cohort.planes[index].name + offset + (isSoftTissue ? ", soft tissue" : "");
    });
  }

  update();
  return [figures, slider];
}

function moveSlider(slider, step) {
  slider.value = Number(slider.value) + step;
  slider.oninput();
}

function stepSlices(container, step) {
  for (const slider of container?.querySelectorAll(".slices") ?? []) moveSlider(slider, step);
}

// Display options, by their keys.
const DISPLAY_TOGGLES = {
  w: {
    label: "Soft tissue",
    isOn: () => display.isSoftTissue,
    toggle() {
      display.isSoftTissue = !display.isSoftTissue;
      stepSlices(document, 0);
    },
  },
  z: {
    label: "Zoom",
    isOn: () => document.body.classList.contains("zoomed"),
    toggle() {
      document.body.classList.toggle("zoomed");
      document.querySelector("article.selected")?.scrollIntoView();
    },
  },
  m: {
    label: "Rings",
    isOn: () => !document.body.classList.contains("no-rings"),
    toggle: () => document.body.classList.toggle("no-rings"),
  },
};

function toggleDisplay(key) {
  DISPLAY_TOGGLES[key].toggle();
  document.getElementById(`toggle-${key}`)?.setAttribute("aria-pressed", DISPLAY_TOGGLES[key].isOn());
}

function createDisplayButtons() {
  return Object.entries(DISPLAY_TOGGLES).map(([key, { label, isOn }]) =>
    createButton(label, () => toggleDisplay(key), { id: `toggle-${key}`, ariaPressed: isOn() }));
}

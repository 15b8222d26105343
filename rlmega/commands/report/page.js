// The page is whole without this script, which hides runs and reads values off the curves.
const boxes = [...document.querySelectorAll("nav input")];
const reading = document.getElementById("reading");

boxes.forEach((box, run) => box.addEventListener("change", () => {
  for (const part of document.querySelectorAll(`[data-run="${run}"]`)) part.classList.toggle("off", !box.checked);
}));

function read(event) {
  const plot = event.target.closest("svg");
  reading.hidden = !plot;
  if (!plot) return;
  const area = plot.getBoundingClientRect();
  const range = plot.closest("figure").dataset;
  const step = Number(range.first) + (range.last - range.first) * (event.clientX - area.left) / area.width;
  const distance = ([first, last]) => Math.abs((first + last) / 2 - step);
  reading.replaceChildren(...[...plot.querySelectorAll("g:not(.off)")].map((curve) => {
    const [first, last, text] = JSON.parse(curve.dataset.readings).reduce((a, b) => distance(b) < distance(a) ? b : a);
    const line = document.createElement("div");
    const steps = first === last ? `step ${first}` : `steps ${first} to ${last}`;
    line.className = curve.getAttribute("class");
    line.textContent = `${text} at ${steps}, ${boxes[curve.dataset.run].parentElement.textContent}`;
    return line;
  }));
  const room = document.documentElement.clientWidth - reading.offsetWidth - 4;
  reading.style.left = `${Math.max(4, Math.min(event.clientX + 12, room))}px`;
  reading.style.top = `${Math.max(4, event.clientY - reading.offsetHeight - 12)}px`;
}
addEventListener("pointermove", read);
addEventListener("pointerdown", read);
addEventListener("scroll", () => { reading.hidden = true; });

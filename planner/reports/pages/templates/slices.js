const lookup = JSON.parse(document.getElementById("lookup").textContent);
const device = document.getElementById("device");

function showSlices() {
  const isKnown = device.value !== "" && device.validity.valid;
  document.querySelectorAll("td.slice").forEach((cell, row) => {
    const spans = lookup.tensors[row].map((number) => {
      const { spans, tileOf } = lookup.dims[number];
      return spans[tileOf && isKnown ? tileOf[device.valueAsNumber] : 0].join(":");
    });
    cell.textContent = isKnown ? `[${spans.join(", ")}]` : "";
  });
}

device.addEventListener("input", showSlices);
showSlices();

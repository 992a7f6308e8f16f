// A slider, box, switch or menu for each of the stream's live controls, made from its schema.

export const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};

// A wider range is typed, since a slider could not pick a useful value from it.
const WIDEST_SLIDER = 100;

// Gives the element, and how to read and write its value.
function field({ type, min, max, choices }) {
  if (type === "bool") {
    const element = make("input", { type: "checkbox" });
    return { element, read: () => element.checked, write: (value) => (element.checked = Boolean(value)) };
  }
  if (choices) {
    const element = make("select", {}, ...choices.map((choice) => make("option", {}, choice)));
    return { element, read: () => element.value, write: (value) => (element.value = value) };
  }
  const isSlider = max - min <= WIDEST_SLIDER;
  const step = type === "int" ? 1 : isSlider ? (max - min) / 100 : "any";
  const element = make("input", { type: isSlider ? "range" : "number", min: min ?? "", max: max ?? "", step });
  const read = () => (element.value === "" ? null : element.valueAsNumber);
  return { element, read, write: (value) => (element.value = value ?? "") };
}

export class Controls {
  #layout = "";
  // For each control, a function that shows its value.
  #writers = new Map();

  constructor(container, onChange) {
    Object.assign(this, { container, onChange });
  }

  // A list has a field for each of its items.
  #rows(control) {
    const isList = control.type === "list";
    const fields = isList ? control.value.map(() => field(control.items)) : [field(control)];
    const outputs = fields.map(() => make("output", {}));
    const label = (index) => (outputs[index].value = fields[index].element.type === "range" ? fields[index].element.value : "");
    this.#writers.set(control.name, (value) =>
      fields.forEach(({ element, write }, index) => {
        // The user may be in the middle of a change.
        if (element !== document.activeElement) write(isList ? value[index] : value);
        label(index);
      }),
    );
    return fields.map(({ element }, index) => {
      element.name = control.name;
      element[element.type === "range" ? "oninput" : "onchange"] = () => {
        label(index);
        this.onChange(control.name, isList ? fields.map(({ read }) => read()) : fields[0].read());
      };
      const title = control.name.replaceAll("_", " ") + (isList ? ` ${index + 1}` : "");
      return make("label", { title: control.help ?? "" }, title, element, outputs[index]);
    });
  }

  update(controls) {
    const layout = JSON.stringify(controls.map(({ name, type, value }) => [name, type === "list" && value.length]));
    if (layout !== this.#layout) {
      const focused = this.container.contains(document.activeElement) && document.activeElement.name;
      this.#layout = layout;
      this.container.replaceChildren(...controls.flatMap((control) => this.#rows(control)));
      controls.forEach(({ name, value }) => this.#writers.get(name)(value));
      [...this.container.querySelectorAll("[name]")].find(({ name }) => name === focused)?.focus();
    }
    controls.forEach(({ name, value }) => this.#writers.get(name)(value));
  }
}

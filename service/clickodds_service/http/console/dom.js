// DOM helpers. Strings are inserted only as text nodes, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** createElement("td.number", "3") returns <td class="number">3</td>. Falsy children are skipped. */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  element.append(...children.filter(Boolean));
  return element;
}

/** `dimension` is "width" or "height"; `fraction` is in [0, 1]. */
export function createBar(selector, dimension, fraction) {
  const element = createElement(selector);
  element.style[dimension] = `${100 * fraction}%`;
  return element;
}

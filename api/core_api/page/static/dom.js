// Helpers for building elements. A string always becomes a text node, and is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** Make an element. `name` is a tag with any classes, such as "p.muted". */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

export const button = (name, label, onclick) => element(name, { type: "button", onclick }, label);

/**
 * Make `shown` equal to `wanted` with as little change as possible. A node that stays keeps its
 * layout, selection, focus and scroll position, and also its old event handlers.
 */
export function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown instanceof Text && wanted instanceof Text && wanted.data.startsWith(shown.data)) {
    shown.appendData(wanted.data.slice(shown.length));
  } else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    shown.replaceWith(wanted); // its tag or attributes differ
  } else if (shown.localName !== "button") { // which may be saying "Copied"
    patchChildren(shown, [...wanted.childNodes]);
  }
}

function patchChildren(parent, wanted) {
  const shown = [...parent.childNodes];
  wanted.forEach((node, index) => (shown[index] ? patch(shown[index], node) : parent.append(node)));
  for (const node of shown.slice(wanted.length)) node.remove();
}

/** Set an element's text. If that only adds to it, a selection and a screen reader's place last. */
export function setText(node, text) {
  patchChildren(node, text ? [new Text(text)] : []);
}

/** Show a message, or hide its element if it is empty. */
export function showText(node, text) {
  setText(node, text);
  node.hidden = !text;
}

export function copyButton(name, label, getText) {
  const made = button(name, label, async () => {
    try {
      await navigator.clipboard.writeText(getText());
      made.textContent = "Copied";
      setTimeout(() => (made.textContent = label), 1500);
    } catch {
      // Browsers offer the clipboard only over HTTPS and on localhost.
      byId("copy-text").value = getText();
      byId("copy-dialog").showModal();
      byId("copy-text").select();
    }
  });
  return made;
}

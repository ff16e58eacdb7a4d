// The images that wait to be sent with the next message.

import { button, byId, element } from "./dom.js";
import { bytes } from "./format.js";

const BASE64_GROWTH = 4 / 3;

function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  #list = byId("attachments");
  #input = byId("image-input");
  #server = null;
  #onProblem;

  constructor(onProblem) {
    this.#onProblem = onProblem;
    byId("attach").onclick = () => this.#input.click();
    this.#input.onchange = () => {
      this.#addFiles([...this.#input.files]);
      this.#input.value = ""; // so that the same file can be chosen again
    };
    const take = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      this.#addFiles([...files]);
    };
    byId("prompt").onpaste = (event) => {
      // Text that is copied from a spreadsheet comes with a picture of itself.
      if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
    };
    byId("chat").ondrop = (event) => take(event, event.dataTransfer);
    byId("chat").ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  setServer(server) {
    this.#server = server;
    byId("attach").hidden = !server.takes_images;
  }

  /** The images' data URLs. */
  get urls() {
    return [...this.#list.querySelectorAll("img")].map((image) => image.src);
  }

  set urls(urls) {
    this.#list.replaceChildren();
    for (const url of urls) this.#add(url);
  }

  #add(url) {
    const remove = button("button", "×", () => {
      item.remove();
      byId("prompt").focus();
    });
    remove.ariaLabel = "Remove this image";
    const item = element("li", {}, element("img", { src: url, alt: "An attached image" }), remove);
    this.#list.append(item);
  }

  async #addFiles(files) {
    this.#onProblem("");
    for (const file of files) {
      try {
        this.#check(file);
        this.#add(await readAsUrl(file));
      } catch (error) {
        this.#onProblem(error.message);
      }
    }
  }

  #check(file) {
    const largest = this.#server.max_body_bytes / BASE64_GROWTH;
    if (!this.#server.takes_images) throw new Error("This model takes no images.");
    if (!this.#input.accept.split(",").includes(file.type)) {
      throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
    }
    if (file.size > largest) {
      throw new Error(`${file.name} is ${bytes(file.size)}, and --max-body-bytes allows ${bytes(largest)}.`);
    }
  }
}

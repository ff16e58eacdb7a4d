// Keeps the end of a growing box in view, until the reader scrolls up from it.

const AT_END_PIXELS = 2;
const NEAR_END_PIXELS = 40;

export class EndFollower {
  #box;
  #isFollowing = true;
  #lastTop = 0;

  constructor(box) {
    this.#box = box;
    box.onscroll = () => this.#noteScroll();
    new ResizeObserver(() => this.keepUp()).observe(box); // which also sees a hidden box reappear
  }

  /** Go to the end, wherever the reader is. */
  follow() {
    this.#isFollowing = true;
    this.keepUp();
  }

  /** Call this after the content has changed. */
  keepUp() {
    if (!this.#isFollowing) return;
    this.#box.scrollTop = this.#box.scrollHeight;
    this.#lastTop = this.#box.scrollTop;
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const distance = scrollHeight - scrollTop - clientHeight;
    // Content that shrinks also moves the box up, but leaves it at its end.
    if (scrollTop < this.#lastTop) this.#isFollowing = distance < AT_END_PIXELS;
    else if (distance < NEAR_END_PIXELS) this.#isFollowing = true;
    this.#lastTop = scrollTop;
  }
}

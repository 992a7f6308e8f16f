// Sends a camera's or a file's frames to rillet, at the stream's size and rate.

import { upload } from "./connection.js";

const JPEG_QUALITY = 0.9;

export class Input {
  // Tells this page's frames from another tab's.
  id = crypto.randomUUID();
  #canvas = document.createElement("canvas");
  // The frames that have been captured since the upload in progress began.
  #waiting = [];
  #isUploading = false;
  #timer = null;

  constructor(video) {
    this.video = video;
  }

  get isOn() {
    return !this.video.hidden;
  }

  async openCamera() {
    const stream = await navigator.mediaDevices.getUserMedia({ video: true }).catch((error) => {
      throw new Error(`the camera cannot be used: ${error.message}`);
    });
    this.close();
    this.video.srcObject = stream;
    await this.#play("the camera gives no frames");
  }

  async openFile(file) {
    this.close();
    this.video.src = URL.createObjectURL(file);
    await this.#play(`this browser cannot play ${file.name} as a video`);
  }

  async #play(problem) {
    const plays = await this.video.play().then(() => this.video.videoWidth > 0, () => false);
    if (!plays) {
      this.close();
      throw new Error(problem);
    }
    this.video.hidden = false;
  }

  close() {
    clearTimeout(this.#timer);
    this.video.srcObject?.getTracks().forEach((track) => track.stop());
    if (this.video.src) URL.revokeObjectURL(this.video.src);
    this.video.removeAttribute("src");
    Object.assign(this.video, { srcObject: null, hidden: true });
    this.#waiting = [];
  }

  // `status` is the server's, with the stream's size and rate.
  startSending({ width, height, fps }) {
    clearTimeout(this.#timer);
    Object.assign(this.#canvas, { width: width ?? this.video.videoWidth, height: height ?? this.video.videoHeight });
    let due = performance.now();
    const tick = () => {
      due = Math.max(due + 1000 / fps, performance.now());
      this.#timer = setTimeout(tick, due - performance.now());
      // A slow connection loses the oldest frames, so the rest stay recent.
      this.#waiting = [...this.#waiting, this.#capture()].slice(-Math.ceil(fps / 2));
      this.#upload();
    };
    tick();
  }

  // One frame in the form that the server reads, cropped to cover the stream's size.
  async #capture() {
    const [{ width, height }, { videoWidth, videoHeight }] = [this.#canvas, this.video];
    const scale = Math.max(width / videoWidth, height / videoHeight);
    const [drawnWidth, drawnHeight] = [videoWidth * scale, videoHeight * scale];
    const header = new DataView(new ArrayBuffer(12));
    header.setFloat64(0, performance.now(), true);
    const context = this.#canvas.getContext("2d");
    context.imageSmoothingQuality = "high";
    context.drawImage(this.video, (width - drawnWidth) / 2, (height - drawnHeight) / 2, drawnWidth, drawnHeight);
    const jpeg = await new Promise((done) => this.#canvas.toBlob(done, "image/jpeg", JPEG_QUALITY));
    header.setUint32(8, jpeg.size, true);
    return new Blob([header, jpeg]);
  }

  async #upload() {
    if (this.#isUploading) return;
    this.#isUploading = true;
    while (this.#waiting.length) {
      // Frames that fail to arrive are lost, as a camera's would be. The connection reports its own troubles.
      await Promise.all(this.#waiting.splice(0)).then((frames) => upload(`input/${this.id}`, frames)).catch(() => {});
    }
    this.#isUploading = false;
  }
}

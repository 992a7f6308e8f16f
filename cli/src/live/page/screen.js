// Decodes frames onto the canvas as they arrive, since the server sends each when it is due. It also records the canvas.

// Constrained Baseline, at any level.
const H264 = { codec: "avc1.42E034", optimizeForLatency: true };
const RECORDING_TYPES = ["video/mp4;codecs=avc1", "video/webm", "video/mp4"];
const RECORDING_BITS_PER_SECOND = 16e6;

export class Screen {
  #decoder = null;
  // The facts of the frames that the decoder holds, by timestamp.
  #decoding = new Map();
  #timestamp = 0;
  #lastJpeg = Promise.resolve();
  #recorder = null;
  codec = "jpeg";

  // `onDecoderFault` is called once the codec has become JPEG.
  constructor(canvas, { onShown, onDecoderFault }) {
    Object.assign(this, { canvas, onShown, onDecoderFault });
    // A canvas that has no context cannot be recorded.
    canvas.getContext("2d");
  }

  async chooseCodec() {
    const support = await globalThis.VideoDecoder?.isConfigSupported(H264).catch(() => null);
    if (support?.supported) this.codec = "h264";
  }

  receive({ frame, codec, key, data }) {
    if (codec === "jpeg") {
      const image = createImageBitmap(new Blob([data]));
      const draw = (bitmap) => this.#draw(bitmap, bitmap.width, bitmap.height, frame);
      this.#lastJpeg = this.#lastJpeg.then(() => image).then(draw, () => {});
      return;
    }
    if (this.#decoder?.state !== "configured") {
      if (!key) return;
      this.#startDecoder();
    }
    const timestamp = (this.#timestamp += 40000);
    this.#decoding.set(timestamp, frame);
    this.#decoder.decode(new EncodedVideoChunk({ type: key ? "key" : "delta", timestamp, data }));
  }

  #startDecoder() {
    this.#decoding.clear();
    this.#decoder = new VideoDecoder({
      output: (image) => {
        const frame = this.#decoding.get(image.timestamp);
        this.#decoding.delete(image.timestamp);
        this.#draw(image, image.displayWidth, image.displayHeight, frame);
      },
      error: (error) => {
        // A browser takes its decoder back from a tab that is idle, which is no fault of the codec.
        if (error.name !== "QuotaExceededError") this.codec = "jpeg";
        this.onDecoderFault();
      },
    });
    this.#decoder.configure(H264);
  }

  #draw(image, width, height, frame) {
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
    this.canvas.getContext("2d").drawImage(image, 0, 0);
    image.close();
    this.onShown(frame);
  }

  get isRecording() {
    return this.#recorder !== null;
  }

  // Starts a recording, or ends it and downloads its file.
  toggleRecording() {
    if (this.#recorder) {
      this.#recorder.stop();
      this.#recorder = null;
      return;
    }
    const mimeType = RECORDING_TYPES.find((type) => globalThis.MediaRecorder?.isTypeSupported(type));
    if (!mimeType) throw new Error("this browser cannot record");
    const recorder = new MediaRecorder(this.canvas.captureStream(), { mimeType, videoBitsPerSecond: RECORDING_BITS_PER_SECOND });
    recorder.ondataavailable = ({ data }) => {
      recorder.stream.getTracks().forEach((track) => track.stop());
      if (!data.size) return;
      const download = mimeType.includes("mp4") ? "rillet.mp4" : "rillet.webm";
      const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(data), download });
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60000);
    };
    recorder.start();
    this.#recorder = recorder;
  }
}

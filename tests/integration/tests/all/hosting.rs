//! Inside a program that uses CUDA itself: its context, its streams, its kernels, its captures and its faults.

use rillet_integration::*;
use rillet_rs::{Decoder, Model, Sampler, abi};
use serde_json::json;
use std::ffi::CStr;

/// `invert` writes the complement of a byte for each block, and `fault` spoils its context.
const KERNELS: &CStr = c"
.version 7.0
.target sm_80
.address_size 64

.visible .entry invert(.param .u64 source, .param .u64 target) {
    .reg .b32 %block, %value;
    .reg .b64 %offset, %from, %to;
    mov.u32 %block, %ctaid.x;
    cvt.u64.u32 %offset, %block;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.u8 %value, [%from];
    not.b32 %value, %value;
    st.u8 [%to], %value;
    ret;
}

.visible .entry fault() {
    trap;
}";

struct Video {
    sampler: Sampler,
    decoder: Decoder,
}

impl Video {
    fn of(model: &Model) -> Self {
        let sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
        Self { sampler, decoder: model.decoder(&options(json!({}))).unwrap() }
    }

    fn push_block(&mut self) -> rillet_rs::Result<()> {
        self.sampler.advance()?;
        self.decoder.push(&self.sampler.view("latents")?)
    }

    fn next_block(&mut self) -> rillet_rs::Result<Vec<u8>> {
        self.push_block()?;
        Ok(self.decoder.take(abi::FORMAT_RGB8)?.unwrap().bytes.to_vec())
    }

    /// Enough to fill the window, and to replay graphs.
    fn first_blocks(mut self) -> Vec<Vec<u8>> {
        (0..9).map(|_| self.next_block().unwrap()).collect()
    }
}

fn plain_blocks() -> Vec<Vec<u8>> {
    Video::of(&Device::Cuda.load("longlive2-tiny")).first_blocks()
}

fn load_in(context: usize, stream: usize) -> Model {
    let runtime = Device::Cuda.runtime(json!({"cuda_context": context, "cuda_stream": stream}));
    runtime.load(&checkpoint("longlive2-tiny"), &json!({})).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn the_hosts_kernel_reads_pictures_in_its_own_context_and_stream() {
    let driver = Driver::open();
    let context = driver.new_context();
    let expected = plain_blocks();
    assert_eq!(driver.current_context(), context, "a runtime on the primary context left that one current");

    let (stream, invert) = (driver.new_stream(), driver.kernel(KERNELS, c"invert"));
    let results: Vec<usize> = expected.iter().map(|block| driver.filled(0, block.len())).collect();
    assert!(driver.wait_for_all());
    let mut video = Video::of(&load_in(context, stream));
    // Nothing here waits, so only the stream's order keeps a block from being read early or overwritten.
    for (block, result) in expected.iter().zip(&results) {
        video.push_block().unwrap();
        let wanted = abi::Frames { device: abi::DEVICE_CUDA, ..Default::default() };
        // SAFETY: no buffer is given, and the kernel gets two addresses with a byte for each of its blocks.
        unsafe {
            let frames = video.decoder.take_frames(wanted).unwrap();
            assert_eq!(frames.count as usize * frames.height as usize * frames.row_pitch, block.len());
            driver.launch(invert, block.len(), stream, &[frames.data as usize, *result]);
        }
    }
    for (index, (block, result)) in expected.iter().zip(results).enumerate() {
        let inverted: Vec<u8> = block.iter().map(|byte| !byte).collect();
        assert!(driver.download(result, block.len(), stream) == inverted, "block {index}");
    }
    assert_eq!(driver.current_context(), context);
}

/// Such a wait would fail if a stream were being captured.
#[test]
#[ignore = "needs a GPU"]
fn the_host_may_wait_for_the_whole_cuda_device_meanwhile() {
    let (model, driver) = (Device::Cuda.load("longlive2-tiny"), Driver::open());
    let run = || streamed(&model, json!({"prompt": "a"}), 9);
    let expected = run();
    std::thread::scope(|scope| {
        let worker = scope.spawn(run);
        driver.use_primary_context();
        while !worker.is_finished() {
            assert!(driver.wait_for_all());
        }
        assert_eq!(worker.join().unwrap(), expected);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_host_may_capture_a_graph_meanwhile() {
    if has_run_alone() {
        return;
    }
    let (expected, driver) = (plain_blocks(), Driver::open());
    let model = load_in(driver.new_context(), driver.new_stream());
    let run = || Video::of(&model).first_blocks();
    assert!(driver.while_capturing(run) == expected, "on the capturing thread");
    let elsewhere = || std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    assert!(driver.while_capturing(elsewhere) == expected, "on another thread");
}

#[test]
#[ignore = "needs a GPU"]
fn a_spoilt_context_gives_errors_and_the_cpu_goes_on() {
    if has_run_alone() {
        return;
    }
    let driver = Driver::open();
    let (context, stream) = (driver.new_context(), driver.new_stream());
    let model = load_in(context, stream);
    let mut video = Video::of(&model);
    video.next_block().unwrap();
    // SAFETY: the kernel takes nothing.
    unsafe { driver.launch(driver.kernel(KERNELS, c"fault"), 1, stream, &[]) };
    assert!(!driver.wait_for_all());

    refusal(video.next_block(), abi::ERROR_DEVICE);
    refusal(video.sampler.reset(), abi::ERROR_DEVICE);
    refusal(model.decoder(&options(json!({}))), abi::ERROR_DEVICE);
    drop((video, model));
    assert_eq!(streamed(&Device::Cpu.load("longlive2-tiny"), json!({"prompt": "a"}), 1).shape(), [2, 48, 2, 4]);
}

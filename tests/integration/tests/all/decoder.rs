//! Taking pictures: formats, the caller's buffers, device memory and the queue.

use rillet_integration::{Device, assert_mentions, on_each_device, options, refusal, varied};
use rillet_rs::{Decoder, abi};
use serde_json::json;

on_each_device!(formats_agree, a_pitched_buffer_takes_whole_pictures, the_queue_is_bounded_and_ordered);

const ROW: usize = 48;
const HEIGHT: usize = 32;

/// It holds five pictures.
fn filled(device: Device) -> Decoder {
    let mut decoder = device.load("longlive2-tiny").decoder(&options(json!({"queue_pictures": 9}))).unwrap();
    decoder.push(&varied(&[2, 48, 2, 3]).view()).unwrap();
    decoder
}

fn bytes(device: Device, format: u32) -> Vec<u8> {
    filled(device).take(format).unwrap().unwrap().bytes.to_vec()
}

fn formats_agree(device: Device) {
    let floats = bytes(device, abi::FORMAT_RGB32F);
    let rgb: Vec<u8> =
        floats.as_chunks().0.iter().map(|value| (255.0 * ((f32::from_le_bytes(*value) + 1.0) / 2.0)) as u8).collect();
    assert_eq!((rgb.len(), &rgb), (5 * HEIGHT * ROW * 3, &bytes(device, abi::FORMAT_RGB8)));
    let pixels = || rgb.as_chunks::<3>().0.iter().copied();
    assert_eq!(bytes(device, abi::FORMAT_RGBA8), pixels().flat_map(|[r, g, b]| [r, g, b, 255]).collect::<Vec<_>>());
    assert_eq!(bytes(device, abi::FORMAT_BGRA8), pixels().flat_map(|[r, g, b]| [b, g, r, 255]).collect::<Vec<_>>());
}

const PITCH: usize = 3 * ROW + 7;

fn assert_rows(buffer: &[u8], expected: &[u8]) {
    assert_eq!(buffer.len() / PITCH, expected.len() / (3 * ROW));
    assert!(
        buffer
            .chunks(PITCH)
            .zip(expected.chunks(3 * ROW))
            .all(|(row, expected)| row == [expected, &[0xAB; 7]].concat())
    );
}

fn a_pitched_buffer_takes_whole_pictures(device: Device) {
    let (mut decoder, expected, mut buffer) =
        (filled(device), bytes(device, abi::FORMAT_RGB8), vec![0xAB; 3 * HEIGHT * PITCH]);
    let frames = abi::Frames {
        buffer: buffer.as_mut_ptr().cast(),
        buffer_size: buffer.len(),
        buffer_row_pitch: PITCH,
        ..Default::default()
    };
    // SAFETY: the buffer has at least the size that each call gives.
    let mut take = |frames| unsafe { decoder.take_frames(frames) }.map(|taken| (taken.first, taken.count));
    assert_mentions(
        &refusal(take(abi::Frames { buffer_size: 100, ..frames }), abi::ERROR_INVALID_ARGUMENT),
        &["buffer_size", "4832"],
    );
    assert_mentions(
        &refusal(take(abi::Frames { buffer_row_pitch: 5, ..frames }), abi::ERROR_INVALID_ARGUMENT),
        &["pitch", "144"],
    );
    assert_eq!(take(frames).unwrap(), (0, 3));
    assert_rows(&buffer, &expected[..3 * HEIGHT * 3 * ROW]);
    assert_eq!(
        [abi::Frames { capacity: 1, ..frames }, frames, frames].map(|frames| take(frames).unwrap()),
        [(3, 1), (4, 1), (5, 0)]
    );
    assert_rows(&buffer[..HEIGHT * PITCH], &expected[4 * HEIGHT * 3 * ROW..]);
}

fn the_queue_is_bounded_and_ordered(device: Device) {
    let (mut decoder, frame) = (filled(device), varied(&[1, 48, 2, 3]));
    assert_mentions(
        &refusal(decoder.push(&varied(&[1, 48, 2, 4]).view()), abi::ERROR_INVALID_ARGUMENT),
        &["[any, 48, 2, 3]"],
    );
    decoder.push(&frame.view()).unwrap();
    assert_mentions(&refusal(decoder.push(&frame.view()), abi::ERROR_STATE), &["9 pictures", "queue_pictures"]);
    let taken =
        [(); 3].map(|()| decoder.take(abi::FORMAT_RGB8).unwrap().map(|pictures| (pictures.first, pictures.count)));
    assert_eq!((taken, decoder.ready().unwrap()), ([Some((0, 5)), Some((5, 4)), None], 0));
    decoder.reset().unwrap();
    decoder.push(&varied(&[2, 48, 2, 3]).view()).unwrap();
    assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().bytes, bytes(device, abi::FORMAT_RGB8));
}

#[test]
#[ignore = "needs a GPU"]
fn pictures_go_to_cuda_memory_in_the_default_streams_order() {
    let (mut decoder, expected, size) =
        (filled(Device::Cuda), bytes(Device::Cuda, abi::FORMAT_RGB8), 2 * HEIGHT * PITCH);
    // SAFETY: the driver's functions with their documented types, on memory of the sizes given.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let call = |name: &str, a: usize, b: usize, c: usize| {
            assert_eq!(
                driver.get::<unsafe extern "C" fn(usize, usize, usize) -> i32>(name).unwrap()(a, b, c),
                0,
                "{name}"
            )
        };
        let download = |address: usize, count: usize| {
            let mut host = vec![0u8; count];
            call("cuMemcpyDtoH_v2", host.as_mut_ptr() as usize, address, count);
            host
        };
        let (mut context, mut buffer) = (0usize, 0usize);
        call("cuDevicePrimaryCtxRetain", &raw mut context as usize, 0, 0);
        call("cuCtxSetCurrent", context, 0, 0);
        call("cuMemAlloc_v2", &raw mut buffer as usize, size, 0);
        call("cuMemsetD8_v2", buffer, 0xAB, size);
        let on_device = abi::Frames { device: abi::DEVICE_CUDA, ..Default::default() };
        assert_eq!(
            decoder
                .take_frames(abi::Frames {
                    buffer: buffer as _,
                    buffer_size: size,
                    buffer_row_pitch: PITCH,
                    ..on_device
                })
                .unwrap()
                .count,
            2
        );
        let (first, rest) = expected.split_at(2 * HEIGHT * 3 * ROW);
        assert_rows(&download(buffer, size), first);
        assert_eq!(download(decoder.take_frames(on_device).unwrap().data as usize, rest.len()), rest);
        call("cuMemFree_v2", buffer, 0, 0);
    }
}

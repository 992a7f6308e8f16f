//! Taking pictures: formats, the caller's buffers, device memory and the queue.

use rillet_integration::{Device, Driver, assert_mentions, checkpoint, on_each_device, options, refusal, varied};
use rillet_rs::{Decoder, Tensor, abi};
use serde_json::json;

on_each_device!(
    formats_agree,
    a_pitched_buffer_takes_whole_pictures,
    the_queue_is_bounded_and_ordered,
    a_cancel_before_a_push_changes_nothing
);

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
    assert_mentions(&refusal(decoder.push(&frame.view()), abi::ERROR_FULL), &["9 frames", "queue_pictures"]);
    let taken =
        [(); 3].map(|()| decoder.take(abi::FORMAT_RGB8).unwrap().map(|pictures| (pictures.first, pictures.count)));
    assert_eq!((taken, decoder.ready().unwrap()), ([Some((0, 5)), Some((5, 4)), None], 0));
    decoder.reset().unwrap();
    decoder.push(&varied(&[2, 48, 2, 3]).view()).unwrap();
    assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().bytes, bytes(device, abi::FORMAT_RGB8));
}

fn pushed(decoder: &mut Decoder, latents: &Tensor) -> rillet_rs::Result<Vec<u8>> {
    decoder.push(&latents.view())?;
    Ok(decoder.take(abi::FORMAT_RGB32F)?.unwrap().bytes.to_vec())
}

fn a_cancel_before_a_push_changes_nothing(device: Device) {
    let (mut decoder, mut untouched, frame) = (filled(device), filled(device), varied(&[1, 48, 2, 3]));
    decoder.canceller().cancel();
    refusal(decoder.push(&frame.view()), abi::ERROR_CANCELLED);
    for decoder in [&mut decoder, &mut untouched] {
        assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().count, 5);
    }
    assert_eq!(pushed(&mut decoder, &frame).unwrap(), pushed(&mut untouched, &frame).unwrap());
}

/// On the CPU alone, since on CUDA a push only queues its work.
#[test]
fn another_thread_stops_a_long_push() {
    for (name, channels, remembers) in
        [("longlive2-tiny", 48, true), ("bagel/tiny", 16, false), ("hunyuan/tiny", 16, false)]
    {
        let runtime = Device::Cpu.runtime(json!({}));
        let model = runtime.load(&checkpoint(name), &json!({})).unwrap();
        let [mut decoder, mut untouched] = [(); 2].map(|()| model.decoder(&options(json!({}))).unwrap());
        let used = || runtime.describe().unwrap()["memory"]["used_bytes"].clone();
        let (idle, canceller, long) = (used(), decoder.canceller(), varied(&[1000, channels, 2, 3]));
        std::thread::scope(|scope| {
            let push = scope.spawn(|| decoder.push(&long.view()));
            // A push takes memory once it has begun.
            while used() == idle && !push.is_finished() {
                std::thread::yield_now();
            }
            canceller.cancel();
            refusal(push.join().unwrap(), abi::ERROR_CANCELLED);
        });

        let frame = varied(&[1, channels, 2, 3]);
        assert_eq!(decoder.ready().unwrap(), 0, "{name}");
        if remembers {
            assert_mentions(&refusal(pushed(&mut decoder, &frame), abi::ERROR_STATE), &["halfway", "reset"]);
            decoder.reset().unwrap();
        }
        assert_eq!(pushed(&mut decoder, &frame).unwrap(), pushed(&mut untouched, &frame).unwrap(), "{name}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pictures_go_to_cuda_memory_in_the_default_streams_order() {
    let (mut decoder, expected, size) =
        (filled(Device::Cuda), bytes(Device::Cuda, abi::FORMAT_RGB8), 2 * HEIGHT * PITCH);
    let driver = Driver::open();
    driver.use_primary_context();
    let buffer = driver.filled(0xAB, size);
    let on_device = abi::Frames { device: abi::DEVICE_CUDA, ..Default::default() };
    let own = abi::Frames { buffer: buffer as _, buffer_size: size, buffer_row_pitch: PITCH, ..on_device };
    let (first, rest) = expected.split_at(2 * HEIGHT * 3 * ROW);
    // SAFETY: the buffer has the size that is given.
    let mut take = |frames| unsafe { decoder.take_frames(frames) }.unwrap();
    assert_eq!(take(own).count, 2);
    assert_rows(&driver.download(buffer, size, 0), first);
    assert_eq!(driver.download(take(on_device).data as usize, rest.len(), 0), rest);
}

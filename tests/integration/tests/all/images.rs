//! `rillet image` and `rillet text`, and images as people have them.

use image::codecs::{jpeg::JpegEncoder, webp::WebPEncoder};
use image::{DynamicImage, ExtendedColorType::Rgb8, ImageEncoder, Rgb, RgbImage, Rgba, RgbaImage};
use rillet_integration::*;
use rillet_rs::{Tensor, View, abi, read_tensors};
use serde_json::json;
use std::fs::File;
use std::path::Path;
use std::process::Command;

on_each_device!(several_outputs_are_those_of_their_seeds, text_goes_to_standard_output);

fn rillet(folder: &Path, arguments: &str) -> Command {
    let mut command = program("rillet");
    command
        .current_dir(folder)
        .args(arguments.split(' '))
        .args(["--set", "vae_size=[64,32]", "--set", "vit_size=[56,28]", "-m"])
        .arg(checkpoint("tiny"));
    command
}

fn several_outputs_are_those_of_their_seeds(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let make = |output: &str| {
        succeed(&mut rillet(
            folder.path(),
            &format!("image -p fox --size 50x32 --steps 4 --guidance 3 --device {} {output}", device.name()),
        ))
    };
    for output in
        ["--seed 7 --count 2 -o a.safetensors", "--seed 8 -o b.safetensors", "--seed 8 -o b.png", "--seed 8 -o b.JPG"]
    {
        make(output);
    }
    let read = |name: &str| read_tensors(&folder.path().join(name), |_| true).unwrap();
    let request = small_image(json!({"prompt": "fox", "cfg_text_scale": 3, "seed": 7}));
    assert_close(
        device,
        &read("a-0.safetensors")["latents"],
        &finished(&mut device.load("tiny").sampler("image", &request).unwrap(), "latents"),
    );
    assert_close(device, &read("a-1.safetensors")["image"], &read("b.safetensors")["image"]);

    let [png, jpeg] = ["b.png", "b.JPG"].map(|name| image::open(folder.path().join(name)).unwrap().into_rgb8());
    let green = read("b.safetensors")["image"].rows(1..2);
    assert!(png.pixels().map(|pixel| pixel[1]).eq(green.values().iter().map(|y| (255.0 * (y / 2.0 + 0.5)) as u8)));
    assert_eq!([png.dimensions(), jpeg.dimensions()], [(48, 32); 2]);
}

fn text_goes_to_standard_output(device: Device) {
    let out = succeed(&mut rillet(
        Path::new("."),
        &format!("text -p fox --max-tokens 12 --seed 3 --device {}", device.name()),
    ))
    .stdout;
    let mut sampler =
        device.load("tiny").sampler("text", &options(json!({"prompt": "fox", "max_tokens": 12, "seed": 3}))).unwrap();
    assert_eq!(out, [finished(&mut sampler, "reply").bytes(), b"\n"].concat());
    assert!(out.len() > 10);
}

#[test]
fn a_refused_image_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, part) in [
        ("--size 400x32 -o a.png", "the limit is 192"),
        ("-o a.gif", "must end in .png"),
        ("--image none.png -o a.png", "none.png"),
    ] {
        let output = rillet(folder.path(), &format!("image -p fox --device cpu {arguments}")).output().unwrap();
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &[part]);
        assert_eq!((output.status.code(), folder.path().read_dir().unwrap().count()), (Some(1), 0));
    }
}

#[test]
fn every_form_of_an_image_gives_the_clean_ones_edit() {
    let folder = tempfile::tempdir().unwrap();
    let (path, file) =
        (|name: &str| folder.path().join(name), |name: &str| File::create(folder.path().join(name)).unwrap());
    // Grey squares of 16, which JPEG keeps exactly.
    const GREYS: [u8; 6] = [255, 128, 0, 64, 200, 16];
    let square = |x: u32, y: u32| (x / 16 + 3 * (y / 16)) as usize;
    let clean = DynamicImage::from(RgbImage::from_fn(48, 32, |x, y| Rgb([GREYS[square(x, y)]; 3])));
    clean.save(path("clean.png")).unwrap();
    clean.to_luma8().save(path("grey.png")).unwrap();
    clean.to_rgb16().save(path("deep.png")).unwrap();
    clean.to_luma16().save(path("deep-grey.png")).unwrap();
    RgbaImage::from_fn(48, 32, |x, y| {
        if square(x, y) == 0 { Rgba([9, 200, 9, 0]) } else { Rgba([0, 0, 0, 255 - GREYS[square(x, y)]]) }
    })
    .save(path("alpha.png"))
    .unwrap();
    WebPEncoder::new_lossless(file("web.webp")).write_image(clean.as_bytes(), 48, 32, Rgb8).unwrap();
    let mut photo = JpegEncoder::new_with_quality(file("phone.jpg"), 100);
    photo.set_exif_metadata(b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".to_vec()).unwrap();
    photo.write_image(clean.rotate270().as_bytes(), 32, 48, Rgb8).unwrap();
    let mut indexed = png::Encoder::new(file("palette.png"), 48, 32);
    indexed.set_color(png::ColorType::Indexed);
    indexed.set_palette(
        [[200, 0, 0]].into_iter().chain(GREYS[1..].iter().map(|grey| [*grey; 3])).flatten().collect::<Vec<u8>>(),
    );
    indexed.set_trns(vec![0]);
    indexed
        .write_header()
        .unwrap()
        .write_image_data(&(0..48 * 32).map(|i| square(i % 48, i / 48) as u8).collect::<Vec<_>>())
        .unwrap();
    clean.fliph().save(path("other.png")).unwrap();

    let edit = |name: &str| {
        succeed(&mut rillet(
            folder.path(),
            &format!("image -p red --steps 2 --device cpu --image {name} -o out.safetensors"),
        ));
        read_tensors(&path("out.safetensors"), |_| true).unwrap().remove("latents").unwrap()
    };
    let expected = edit("clean.png");
    for name in ["grey.png", "deep.png", "deep-grey.png", "alpha.png", "web.webp", "phone.jpg", "palette.png"] {
        assert!(edit(name) == expected, "{name}");
    }
    assert!(edit("other.png") != expected);
}

#[test]
fn padded_rows_do_not_shear() {
    let (model, wide) = (Device::Cpu.load("tiny"), varied_picture(32, 53));
    let clean = Tensor::new(
        &[32, 48, 3],
        rillet_rs::Data::U8(wide.bytes().chunks(53 * 3).flat_map(|row| &row[..48 * 3]).copied().collect()),
    );
    let (shape, strides) = ([32, 48, 3], [53 * 3, 3, 1]);
    let raw = abi::Tensor {
        data: wide.bytes().as_ptr().cast_mut().cast(),
        device: abi::Device { kind: abi::DEVICE_CPU, index: 0 },
        ndim: 3,
        dtype: abi::Dtype { code: abi::DTYPE_UINT, bits: 8, lanes: 1 },
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    // SAFETY: it describes part of `wide`, which outlives the options.
    let request = unsafe { options(json!({"vae_size": [48, 32]})).with_view("image", &View::from_abi(&raw)) }.unwrap();
    assert_eq!(model.run("prepare_image", &request).unwrap().tensor("vae_rgb").unwrap(), clean);
}

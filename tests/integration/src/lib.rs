//! What the tests of the built library, plugins and programs share.

mod driver;

pub use driver::Driver;

use rillet_rs::{Model, Observer, Options, Runtime, Sampler, Tensor};
use serde_json::{Value as Json, json};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex};

/// The repository. A kit that runs elsewhere names it in `RILLET_TEST_SOURCE`.
pub static SOURCE: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("RILLET_TEST_SOURCE").map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), PathBuf::from)
});

/// The built library, plugins and programs. `cargo test` builds no plugin, so unless `RILLET_TEST_BUILD` names a
/// folder of them they are built here.
pub static BUILD: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::var_os("RILLET_TEST_BUILD").map_or_else(build, PathBuf::from);
    rillet_rs::open_library(&folder.join("librillet.so")).unwrap();
    folder
});

fn build() -> PathBuf {
    let cargo = |arguments: &[&str]| succeed(Command::new(env!("CARGO")).current_dir(&*SOURCE).args(arguments)).stdout;
    cargo(&["build", "--release", "--workspace"]);
    let metadata: Json = serde_json::from_slice(&cargo(&["metadata", "--no-deps", "--format-version=1"])).unwrap();
    Path::new(metadata["target_directory"].as_str().unwrap()).join("release")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Cpu,
    Cuda,
}

impl Device {
    pub fn name(self) -> &'static str {
        if self == Self::Cpu { "cpu" } else { "cuda" }
    }

    pub fn runtime(self, mut options: Json) -> Runtime {
        LazyLock::force(&BUILD);
        options["device"] = self.name().into();
        Runtime::new(&options).unwrap()
    }

    pub fn logged_runtime(self, options: Json) -> (Runtime, &'static Log) {
        LazyLock::force(&BUILD);
        let log = Box::leak(Box::default());
        (Runtime::observed(&changed(options, json!({"device": self.name()})), log).unwrap(), log)
    }

    /// A golden checkpoint, by name.
    pub fn load(self, name: &str) -> Model {
        self.runtime(json!({})).load(&checkpoint(name), &json!({})).unwrap()
    }
}

/// Makes `NAME::cpu` and `NAME::cuda` tests of functions that take a [`Device`].
#[macro_export]
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test($crate::Device::Cpu);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test($crate::Device::Cuda);
            }
        }
    )*};
}

pub const FAMILIES: [&str; 5] = ["wan", "bagel", "hunyuan", "flood", "lance"];
/// The folders of `tests/golden`. Each name starts with that of its family.
pub const GOLDEN_SETS: [&str; 7] = ["wan", "bagel", "hunyuan", "flood", "lance", "wan-live", "wan-clips"];

/// `name` may start with its family, as in `hunyuan/tiny`. Else it is the first family's that has one.
pub fn checkpoint(name: &str) -> PathBuf {
    let (family, name) = name.split_once('/').unwrap_or(("", name));
    let sets = GOLDEN_SETS.iter().filter(|set| set.starts_with(family));
    let paths = sets.map(|set| SOURCE.join("tests/golden").join(set).join("checkpoints").join(name));
    let mut paths = paths.chain([SOURCE.join("bench/recipes").join(name)]);
    paths.find(|path| path.exists()).unwrap_or_else(|| panic!("there is no checkpoint {name}"))
}

/// A copy of a golden checkpoint, after `edit` has changed its recipe and its config.
pub fn edited_checkpoint(name: &str, edit: impl FnOnce(&mut Json, &mut Json)) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    succeed(Command::new("cp").arg("-r").arg(checkpoint(name).join(".")).arg(folder.path()));
    let paths = ["recipe.json", "files/config.json"].map(|file| folder.path().join(file));
    let [mut recipe, mut config] = paths.each_ref().map(|path| read_json(path));
    edit(&mut recipe, &mut config);
    paths.iter().zip([recipe, config]).for_each(|(path, json)| std::fs::write(path, json.to_string()).unwrap());
    folder
}

/// The rows of a recipe's first file, which is the network's.
pub fn network_rows(recipe: &mut Json) -> &mut Vec<Json> {
    recipe["weights"][0]["tensors"].as_array_mut().unwrap()
}

pub fn read_json(path: &Path) -> Json {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn options(members: Json) -> Options {
    LazyLock::force(&BUILD);
    Options::new(&members).unwrap()
}

pub fn program(name: &str) -> Command {
    Command::new(BUILD.join(name))
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    output
}

/// For a test that needs a process to itself: runs it again in one, unless this is that one. Gives whether it has.
pub fn has_run_alone() -> bool {
    if std::env::var_os("RILLET_TEST_ALONE").is_some() {
        return false;
    }
    let (test, mut alone) = (std::thread::current(), Command::new(std::env::current_exe().unwrap()));
    alone
        .args(["--exact", test.name().expect("a test's thread has its name"), "--include-ignored", "--nocapture"])
        .env("RILLET_TEST_ALONE", "1")
        .env("RILLET_TEST_BUILD", &*BUILD);
    let report = String::from_utf8(succeed(&mut alone).stdout).unwrap();
    println!("{report}");
    assert!(report.contains(" 1 passed"));
    true
}

/// The message of a call that must fail with this code.
#[track_caller]
pub fn refusal<T>(outcome: rillet_rs::Result<T>, code: i32) -> String {
    let error = outcome.err().expect("the call succeeded");
    assert_eq!(error.code, code, "{error}");
    error.message
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(
        !parts.is_empty() && parts.iter().all(|part| message.contains(part)),
        "`{message}` lacks some of {parts:?}"
    );
}

/// `‖out − expected‖ / ‖expected‖`; infinite for another shape, or for unequal integers.
pub fn relative_error(out: &Tensor, expected: &Tensor) -> f64 {
    if out.shape() != expected.shape() || expected.values().is_empty() || out.values().is_empty() {
        return if out == expected { 0.0 } else { f64::INFINITY };
    }
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    norm(&mut out.values().iter().zip(expected.values()).map(|(a, b)| a - b))
        / norm(&mut expected.values().iter().copied())
}

/// Values from -1 to 1 that follow no pattern that matters.
pub fn varied(shape: &[usize]) -> Tensor {
    Tensor::floats(
        shape,
        (0..shape.iter().product()).map(|index: usize| ((index * index % 8191) as f32).sin()).collect(),
    )
}

/// A JSON object with `changes` on top.
pub fn changed(mut members: Json, changes: Json) -> Json {
    members.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    members
}

/// A stream of 64x32 pixels in blocks of two latent frames, with `changes` on top.
pub fn small_stream(changes: Json) -> Options {
    options(changed(
        json!({"width": 64, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2, "sampling_steps": 2}),
        changes,
    ))
}

/// A small request of BAGEL's task `image`, with `changes` on top.
pub fn small_image(changes: Json) -> Options {
    options(changed(
        json!({"width": 48, "height": 32, "steps": 4, "vae_size": [64, 32], "vit_size": [56, 28]}),
        changes,
    ))
}

/// A small request of HunyuanImage-3's task `image`, with no reasoning, and with `changes` on top.
pub fn small_painting(changes: Json) -> Options {
    options(changed(
        json!({"prompt": "a red fox", "system_prompt": "You draw pictures. Keep the light soft.", "bot_task": "image", "steps": 2}),
        changes,
    ))
}

/// A stream of FloodDiffusion with a window of 60 that needs no text encoder, with `changes` on top.
pub fn small_motion(changes: Json, null_tokens: usize) -> Options {
    let options =
        options(changed(json!({"window": 60}), changes)).with_tensor("null_embeds", motion_features(null_tokens, 0));
    options.unwrap().with_tensor("prompt_embeds", motion_features(5, 1)).unwrap()
}

/// Those of different numbers differ.
pub fn motion_features(tokens: usize, number: usize) -> Tensor {
    Tensor::floats(
        &[tokens, 64],
        (0..64 * tokens).map(|index| ((index * index % 8191 + 31 * number) as f32).sin()).collect(),
    )
}

/// A copy of a golden checkpoint with the files `a.safetensors` and `b.safetensors`, which adapt modules of these shapes.
pub fn adapted_checkpoint(name: &str, modules: &[(&str, [usize; 2])]) -> tempfile::TempDir {
    edited_checkpoint(name, |recipe, _| {
        for (path, spread) in [("a.safetensors", -3), ("b.safetensors", -2)] {
            let halves = |(module, [outputs, inputs]): &(&str, [usize; 2])| {
                [("A", [4, *inputs]), ("B", [*outputs, 4])]
                    .map(|(half, shape)| json!([format!("{module}.lora_{half}.weight"), "F32", shape, 0, spread]))
            };
            recipe["weights"]
                .as_array_mut()
                .unwrap()
                .push(json!({"path": path, "tensors": modules.iter().flat_map(halves).collect::<Json>()}));
        }
    })
}

/// What a runtime has logged.
#[derive(Default)]
pub struct Log(pub Mutex<Vec<String>>);

impl Observer for Log {
    fn log(&self, _level: i32, message: &str) {
        self.0.lock().unwrap().push(message.to_owned());
    }
}

/// Bytes `[height, width, 3]`.
pub fn varied_picture(height: usize, width: usize) -> Tensor {
    let bytes = varied(&[height, width, 3]).values().iter().map(|value| (127.5 * (value + 1.0)) as u8).collect();
    Tensor::new(&[height, width, 3], rillet_rs::Data::U8(bytes))
}

/// An output, once the request has been stepped to its end.
pub fn finished(sampler: &mut Sampler, output: &str) -> Tensor {
    while !sampler.step().unwrap().done {}
    sampler.read(output).unwrap()
}

/// That two results differ only by the rounding of the device's usual precision.
#[track_caller]
pub fn assert_close(device: Device, out: &Tensor, expected: &Tensor) {
    let error = relative_error(out, expected);
    assert!(!expected.shape().contains(&0), "there is nothing to compare");
    assert!(error < if device == Device::Cpu { 1e-4 } else { 0.03 }, "off by {error}");
}

/// The latents of the next blocks.
pub fn blocks(sampler: &mut Sampler, count: usize) -> Tensor {
    let block = |_| sampler.advance().and_then(|_| sampler.read("latents")).unwrap();
    Tensor::join(&(0..count).map(block).collect::<Vec<_>>())
}

/// The latents of a new small stream's first blocks.
pub fn streamed(model: &Model, changes: Json, count: usize) -> Tensor {
    blocks(&mut model.sampler("stream", &small_stream(changes)).unwrap(), count)
}

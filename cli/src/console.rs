//! Messages and progress on standard error, and reports on standard output.

use indicatif::{ProgressBar, ProgressStyle};
use rillet_rs::{Observer, abi};
use serde_json::Value as Json;
use std::cell::Cell;
use std::io::{self, Write};
use std::sync::LazyLock;

pub struct Console(ProgressBar);

pub static CONSOLE: LazyLock<Console> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}").expect("a valid template");
    Console(ProgressBar::no_length().with_style(style))
});

thread_local! {
    static SPEAKS: Cell<bool> = const { Cell::new(true) };
}

/// Sets whether this thread's messages, progress and reports are shown. One rank speaks for all.
pub fn speak(speaks: bool) {
    SPEAKS.set(speaks);
}

impl Console {
    pub fn say(&self, message: &str) {
        if SPEAKS.get() {
            let _ = self.0.suspend(|| writeln!(io::stderr(), "{message}"));
        }
    }

    pub fn show(&self, stage: &str, done: u64, total: Option<u64>) {
        if !SPEAKS.get() {
            return;
        }
        if self.0.message() != stage {
            self.0.reset();
            self.0.set_message(stage.to_owned());
        }
        self.0.set_length(total.unwrap_or(done));
        self.0.set_position(done);
    }

    pub fn clear(&self) {
        if SPEAKS.get() {
            self.0.finish_and_clear();
        }
    }
}

impl Observer for Console {
    fn log(&self, level: i32, message: &str) {
        match level {
            abi::LOG_WARNING => self.say(&format!("warning: {message}")),
            _ if std::env::var_os("RILLET_VERBOSE").is_some() => self.say(message),
            _ => {}
        }
    }

    fn progress(&self, stage: &str, done: u64, total: u64) -> bool {
        self.show(stage, done, Some(total));
        !crate::interrupt::cancels_calls()
    }
}

pub fn print(lines: &[String]) -> anyhow::Result<()> {
    CONSOLE.clear();
    Ok(lines.iter().filter(|_| SPEAKS.get()).try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A string without its quotes, or any other value as JSON.
pub fn plain(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

pub fn members(map: &Json) -> impl Iterator<Item = (&String, &Json)> {
    map.as_object().into_iter().flatten()
}

pub fn gigabytes(bytes: &Json) -> f64 {
    bytes.as_f64().unwrap_or(0.0) / 1e9
}

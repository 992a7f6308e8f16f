//! The program `ffmpeg`, as a converter of any video to Y4M.

use crate::console::CONSOLE;
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::JoinHandle;

/// Y4M cannot name its matrix, so FFmpeg is told which to use. Full range and 4:4:4 lose the least.
const FILTERS: &str = "scale=out_color_matrix=bt709:out_range=full,format=yuv444p";
/// FFmpeg's first messages name the cause, and a damaged file can give any number of them.
const MOST_MESSAGES: usize = 3;

pub struct Ffmpeg {
    child: Child,
    messages: Option<JoinHandle<String>>,
}

impl Ffmpeg {
    pub fn on_file(path: &Path) -> Result<(Self, ChildStdout)> {
        // Without the protocol, a name with a colon would be taken for a URL.
        let mut input = OsString::from("file:");
        input.push(path);
        Self::start(input, Stdio::null())
    }

    pub fn on_pipe(mut bytes: impl Read + Send + 'static) -> Result<(Self, ChildStdout)> {
        let (mut ffmpeg, converted) = Self::start("pipe:0".into(), Stdio::piped())?;
        let mut input = ffmpeg.child.stdin.take().context("ffmpeg has no input")?;
        std::thread::spawn(move || io::copy(&mut bytes, &mut input));
        Ok((ffmpeg, converted))
    }

    fn start(input: OsString, standard_input: Stdio) -> Result<(Self, ChildStdout)> {
        let mut command = Command::new("ffmpeg");
        // A playlist may name other files, but nothing on the network.
        command.args(["-nostdin", "-v", "error", "-protocol_whitelist", "file,pipe", "-i"]).arg(input);
        command.args(["-an", "-sn", "-vf", FILTERS, "-f", "yuv4mpegpipe", "pipe:1"]);
        let mut child = match command.stdin(standard_input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(
                    "it is not Y4M, and other formats need the program `ffmpeg`, which is not installed or not on the PATH"
                )
            }
            child => child.context("cannot start ffmpeg")?,
        };
        let (converted, log) = child.stdout.take().zip(child.stderr.take()).context("ffmpeg has no output")?;
        let messages = std::thread::spawn(move || {
            let mut lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
            let first: Vec<_> = lines
                .by_ref()
                .take(MOST_MESSAGES)
                .map(|line| String::from_utf8_lossy(&line).trim().to_owned())
                .collect();
            lines.for_each(drop);
            first.join("; ")
        });
        Ok((Self { child, messages: Some(messages) }, converted))
    }

    /// Waits for the program, whose output has ended or been closed. Its failure is an error, and any other complaint a warning.
    pub fn finish(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        let messages = self.messages.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        ensure!(status.success(), "ffmpeg ended with {status}: {messages}");
        if !messages.is_empty() {
            CONSOLE.say(&format!("warning: the video may be damaged; ffmpeg says: {messages}"));
        }
        Ok(())
    }
}

impl Drop for Ffmpeg {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

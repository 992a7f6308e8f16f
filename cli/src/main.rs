//! The rillet program. It uses nothing but `rillet.h`.

mod bench;
mod chat;
mod check;
mod compare;
mod console;
mod conversation;
mod doctor;
mod fetch;
mod http;
mod hub;
mod image;
mod image_file;
mod info;
mod input;
mod interrupt;
mod live;
mod lockstep;
mod metadata;
mod motion;
mod output;
mod pack;
mod pipeline;
mod pixels;
mod platform;
mod prompt;
mod seed;
mod serve;
mod setup;
mod summary;
mod task;
mod text;
mod video;
mod video_input;

use clap::{Arg, CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

/// Runs generative models a step at a time.
#[derive(Parser)]
#[command(name = "rillet", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

/// Leaves a shared flag out of a command's help, where it rarely applies.
fn hidden(flag: Arg) -> Arg {
    flag.hide(true)
}

#[derive(Subcommand)]
enum Command {
    /// Generate a video
    Video(Box<video::Arguments>),
    /// Play an endless video in a browser, and steer it
    #[command(mut_arg("ranks", hidden))]
    Live(live::Arguments),
    /// Generate an image, or edit one
    #[command(mut_arg("config", hidden))]
    Image(image::Arguments),
    /// Generate a reply to a prompt and any images
    #[command(mut_arg("config", hidden))]
    Text(text::Arguments),
    /// Hold a conversation
    #[command(mut_arg("config", hidden))]
    Chat(chat::Arguments),
    /// Serve a model over HTTP, with OpenAI's API
    Serve(serve::Arguments),
    /// Animate a skeleton
    #[command(mut_arg("ranks", hidden))]
    #[command(mut_arg("precision", |flag| flag.help("f32 or bf16; f32 on the CPU and bf16 on CUDA unless given")))]
    Motion(motion::Arguments),
    /// Show a model's family, files, memory and options, or how an output was made
    Info(info::Arguments),
    /// Download a model from the hub, and print its path
    #[command(mut_arg("ranks", hidden), mut_arg("device", hidden), mut_arg("memory", hidden))]
    Fetch(fetch::Arguments),
    /// Store a model as it is once quantised, so that the next start only reads it
    #[command(mut_arg("ranks", hidden))]
    Pack(pack::Arguments),
    /// Show each layer's error in 8 bits, and the option that keeps the worst in bf16
    #[command(mut_arg("ranks", hidden))]
    Compare(compare::Arguments),
    /// Show the devices, libraries and plugins, and why any is unusable
    Doctor(doctor::Arguments),
    /// Test a plugin's families and attention backends
    CheckPlugin(check::Arguments),
    /// Measure a family's speed
    Bench(bench::Arguments),
    /// Print a shell's script of completions
    Completions { shell: clap_complete::Shell },
    #[command(subcommand, hide = true)]
    Pixels(pixels::Command),
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rillet", &mut script);
    console::print(&[String::from_utf8(script)?])
}

fn main() -> ExitCode {
    platform::prepare_process();
    let outcome = match Arguments::parse().command {
        Command::Video(arguments) => video::run(&arguments),
        Command::Live(arguments) => live::run(&arguments),
        Command::Image(arguments) => image::run(&arguments),
        Command::Text(arguments) => text::run(&arguments),
        Command::Chat(arguments) => chat::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Motion(arguments) => motion::run(&arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Fetch(arguments) => fetch::run(&arguments),
        Command::Pack(arguments) => pack::run(&arguments),
        Command::Compare(arguments) => compare::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::CheckPlugin(arguments) => check::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Completions { shell } => print_completions(shell),
        Command::Pixels(command) => pixels::run(&command),
    };
    console::speak(true);
    console::CONSOLE.clear();
    if let Some(code) = interrupt::exit_code() {
        console::CONSOLE.say("interrupted");
        return code.into();
    }
    match outcome {
        // A reader that has seen enough, such as a player or `head`, is no failure.
        Err(error) if !console::is_closed_pipe(&error) => {
            console::CONSOLE.say(&format!("error: {error:#}"));
            rillet_rs::exit_code(error.downcast_ref()).into()
        }
        _ => ExitCode::SUCCESS,
    }
}

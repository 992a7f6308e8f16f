//! A request's tokens and their RoPE positions. Every request is this chat, whose target is a block of latent tokens or a reply:
//!
//! ```text
//! <|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{sources}{prompt}<|im_end|>\n<|im_start|>assistant\n{target}
//! ```

use crate::config::{LATENT, POSITION_TABLE};
use crate::conversation::{Conversation, Item};
use crate::media::{Media, VaeInput};
use crate::variant::Variant;
use rillet_nn::llm::{ControlTokens, Position, warn_unused};
use rillet_nn::mot::{Grid, MotConfig, MotModel};
use rillet_nn::wan_vae::{TIME_STRIDE, pixel_frames};
use rillet_sdk::{Context, Map, Result, bail, ensure};

// The system prompts that the model was trained with, to the byte: `generate_system_prompt` in `data/common.py`, and
// `config/examples`, of <https://github.com/bytedance/Lance> (Apache 2.0).
const TEXT_TO_IMAGE: &str = "Describe the image by detailing the color, quantity, text, shape, size, texture, spatial \
    relationships of the objects and background:";
const TEXT_TO_VIDEO: &str = "Describe the video by detailing the color, quantity, visible text, shape, size, texture, spatial \
    relationships and motion/camera movements of the objects and background:";
const EDIT: &str = "Describe the key features of the input {} (color, shape, size, texture, objects, background), then explain \
    how the user’s text instruction should alter or modify the {}. Generate a new {} that meets the user’s requirements while \
    maintaining consistency with the original input where appropriate.";
const ASK_IMAGE: &str = "Look at the image carefully and answer the question.";
const ASK_VIDEO: &str = "Watch the video carefully and answer the question.";

/// What follows the user's turn, and what follows a reply.
pub const TO_ASSISTANT: &str = "<|im_end|>\n<|im_start|>assistant\n";
pub const TO_USER: &str = "<|im_end|>\n<|im_start|>user\n";
/// In an edit, the vision encoder's first block opens at this time.
const EDIT_TIME: usize = 1000;
/// The publisher's heights and widths, and its lengths of a video from a text and from an image.
pub const IMAGE_SIZE: [usize; 2] = [768, 768];
const VIDEO_SIZE: [usize; 2] = [480, 848];
const VIDEO_FRAMES: usize = 121;
const ANIMATION_FRAMES: usize = 61;

/// What a sampler task makes.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Text,
    Image,
    Video,
}

impl Task {
    pub fn named(name: &str) -> Self {
        match name {
            "image" => Self::Image,
            "video" => Self::Video,
            _ => Self::Text,
        }
    }

    /// Whether a request of this task has or makes a video, which decides its transformer and its resolutions.
    pub fn involves_video(self, conversation: &Conversation) -> bool {
        self == Self::Video || conversation.has_video()
    }

    /// The resolution of sources for the VAE, and for the vision encoder.
    pub fn resolutions(self, conversation: &Conversation) -> [usize; 2] {
        let [vae, vit] = if self.involves_video(conversation) { [640, 616] } else { [768, 672] };
        let settings = &conversation.settings;
        [settings.count("vae_resolution").unwrap_or(vae), settings.count("vit_resolution").unwrap_or(vit)]
    }
}

#[derive(Clone)]
pub enum Content<'a> {
    Text(Vec<u32>),
    /// A text whose positions do not follow from the tokens before it.
    MovedText(Vec<u32>),
    /// The vision encoder's tokens of a source, whose opening delimiter is at `time`.
    Patches {
        media: &'a Media,
        resolution: usize,
        grid: Grid,
        time: usize,
    },
    Latent {
        input: VaeInput<'a>,
        grid: Grid,
    },
}

/// A text, or a grid of tokens between two delimiters.
#[derive(Clone)]
pub struct Block<'a> {
    pub content: Content<'a>,
    /// The position of its first token.
    pub position: usize,
}

impl Block<'_> {
    pub fn token_count(&self) -> usize {
        match &self.content {
            Content::Text(ids) | Content::MovedText(ids) => ids.len(),
            Content::Patches { grid, .. } | Content::Latent { grid, .. } => grid.tokens() + 2,
        }
    }

    pub fn positions(&self, config: &MotConfig) -> Vec<Position> {
        match &self.content {
            Content::Text(ids) | Content::MovedText(ids) => {
                (0..ids.len()).map(|index| [self.position + index; 3]).collect()
            }
            Content::Latent { grid, .. } => grid.positions(config, self.position),
            Content::Patches { grid, time, .. } => {
                let moved = |[own, row, column]: Position| [own - self.position + time, row, column];
                grid.positions(config, self.position).into_iter().map(moved).collect()
            }
        }
    }
}

/// The latent tokens that a request denoises.
pub struct Target {
    pub grid: Grid,
    /// The position of their opening delimiter in the conditional branch, and in the one without the prompt.
    pub positions: [usize; 2],
}

/// A conversation as a request of one task sees it.
pub struct Sequence<'a> {
    model: &'a Variant,
    task: Task,
    pub blocks: Vec<Block<'a>>,
    /// The number of tokens before the first item, and after each.
    pub item_ends: Vec<usize>,
    token_count: usize,
    /// The position of the next token.
    pub position: usize,
    /// The index of the prompt's block, if the conversation ends in a text.
    prompt: Option<usize>,
    /// The image that a video starts from. It has no block of its own.
    pub first_frame: Option<VaeInput<'a>>,
}

/// The system prompt, and whether the request is an edit.
fn purpose(task: Task, conversation: &Conversation) -> Result<(String, bool)> {
    let [images, videos] =
        [false, true].map(|is_video| conversation.media().filter(|media| media.is_video == is_video).count());
    Ok(match (task, images, videos) {
        (Task::Text, _, 0) => (ASK_IMAGE.into(), false),
        (Task::Text, ..) => (ASK_VIDEO.into(), false),
        (Task::Image, 0, 0) => (TEXT_TO_IMAGE.into(), false),
        (Task::Image, _, 0) => (EDIT.replace("{}", "image"), true),
        (Task::Image, ..) => {
            bail!(InvalidArgument, "an image is edited from images, and a video was given; use the task `video`")
        }
        (Task::Video, 0 | 1, 0) => (TEXT_TO_VIDEO.into(), false),
        (Task::Video, 0, _) => (EDIT.replace("{}", "video"), true),
        (Task::Video, ..) => bail!(
            InvalidArgument,
            "a video starts from one image, or is edited from videos alone; the request has {images} images and {videos} videos"
        ),
    })
}

/// The latent frames of the longest video that has at most this many frames.
fn whole_latent_frames(pixel_frames: usize) -> usize {
    (pixel_frames - 1) / TIME_STRIDE + 1
}

fn check_table(grid @ Grid([frames, rows, columns]): Grid) -> Result<Grid> {
    let (table, stride) = (POSITION_TABLE, LATENT.stride());
    let last = table.entry([0, rows - 1, columns - 1]);
    let most = table.entries().saturating_sub(last).div_ceil(table.side * table.side);
    ensure!(
        frames <= most,
        InvalidArgument,
        "{} frames of {}x{} are past the position table; the limit at that size is {} frames",
        pixel_frames(frames),
        columns * stride,
        rows * stride,
        pixel_frames(most)
    );
    Ok(grid)
}

impl<'a> Sequence<'a> {
    /// The system prompt and the user's turn, which is left open.
    pub fn new(model: &'a Variant, task: Task, conversation: &'a Conversation) -> Result<Self> {
        let (Conversation { items, settings }, (usual_system, edits)) = (conversation, purpose(task, conversation)?);
        let ([vae_resolution, resolution], seed) =
            (task.resolutions(conversation), settings.int("vae_seed").unwrap_or(0));
        let mut own = Self {
            model,
            task,
            blocks: Vec::new(),
            item_ends: Vec::new(),
            token_count: 0,
            position: 0,
            prompt: None,
            first_frame: None,
        };
        own.push_template(&format!(
            "<|im_start|>system\n{}{TO_USER}",
            settings.text("system").unwrap_or(&usual_system)
        ))?;
        let (mut number, mut first_source) = (0, None);
        for item in items {
            own.item_ends.push(own.token_count());
            own.prompt = matches!(item, Item::Text(_)).then_some(own.blocks.len());
            let media = match item {
                Item::Text(ids) => {
                    own.push(Content::Text(ids.clone()))?;
                    continue;
                }
                Item::Media(media) => &**media,
            };
            let input = VaeInput { media, resolution: vae_resolution, seed, number };
            number += 1;
            if task == Task::Video && !edits {
                own.first_frame = Some(input);
                continue;
            }
            let time =
                if edits { EDIT_TIME + own.position - *first_source.get_or_insert(own.position) } else { own.position };
            own.push(Content::Patches { media, resolution, grid: media.vit_grid(resolution)?, time })?;
            if edits {
                own.push(Content::Latent { input, grid: check_table(media.vae_grid(vae_resolution)?)? })?;
            }
        }
        own.item_ends.push(own.token_count());
        Ok(own)
    }

    fn push(&mut self, content: Content<'a>) -> Result<()> {
        let block = Block { content, position: self.position };
        self.model.check_capacity(self.token_count(), block.token_count())?;
        self.position = match &block.content {
            Content::Text(ids) | Content::MovedText(ids) => self.position + ids.len(),
            Content::Patches { grid, .. } | Content::Latent { grid, .. } => {
                grid.closing_position(self.model.llm(), self.position) + 1
            }
        };
        self.token_count += block.token_count();
        self.blocks.push(block);
        Ok(())
    }

    fn push_template(&mut self, text: &str) -> Result<()> {
        self.push(Content::Text(self.model.vocabulary()?.ids(text, ControlTokens::Allowed)?))
    }

    /// Closes the user's turn, and opens the assistant's.
    pub fn closed(mut self) -> Result<Self> {
        self.push_template(TO_ASSISTANT).map(|()| self)
    }

    /// Takes off the last token of a closed sequence, which is the first that text generation feeds.
    pub fn pop_token(&mut self) -> u32 {
        let Some(Block { content: Content::Text(ids), .. }) = self.blocks.last_mut() else {
            unreachable!("it is closed")
        };
        (self.position, self.token_count) = (self.position - 1, self.token_count - 1);
        ids.pop().expect("the template has tokens")
    }

    pub fn token_count(&self) -> usize {
        self.token_count
    }

    /// The blocks of a closed sequence without its prompt. The tokens after the prompt keep their positions.
    pub fn without_prompt(&self) -> Vec<Block<'a>> {
        let Some(prompt) = self.prompt else { return self.blocks.clone() };
        let moved = |block: &Block<'a>| match &block.content {
            Content::Text(ids) => Block { content: Content::MovedText(ids.clone()), position: block.position },
            _ => block.clone(),
        };
        self.blocks[..prompt].iter().cloned().chain(self.blocks[prompt + 1..].iter().map(moved)).collect()
    }

    /// The grid and the position of each source's latent block.
    fn latents(&self) -> Vec<(Grid, usize)> {
        let latent = |block: &Block| match block.content {
            Content::Latent { grid, .. } => Some((grid, block.position)),
            _ => None,
        };
        self.blocks.iter().filter_map(latent).collect()
    }

    /// Warns of the options of size that a source overrules, and of a length that is rounded down.
    pub fn warn_of_sizes(&self, context: &Context, options: &Map) {
        let is_edit = !self.latents().is_empty();
        if is_edit || self.first_frame.is_some() {
            let reason = "beside a source, whose shape and `vae_resolution` decide the size";
            warn_unused(context, options, &["width", "height"], reason);
        }
        if is_edit {
            warn_unused(context, options, &["pixel_frames"], "on an edit, which has the length of its source");
        } else if let Some(asked) = options.count("pixel_frames").filter(|_| self.task == Task::Video) {
            let made = pixel_frames(whole_latent_frames(asked));
            if made < asked {
                context.warn(&format!(
                    "a video has 4k + 1 frames, so `pixel_frames` is rounded down from {asked} to {made}"
                ));
            }
        }
    }

    /// What follows a closed sequence in the task `image` or `video`.
    pub fn target(&self, options: &Map) -> Result<Target> {
        let frames = |usual| whole_latent_frames(options.count("pixel_frames").unwrap_or(usual));
        let latents = self.latents();
        let grid = match (latents.last(), self.first_frame) {
            (Some((grid, _)), _) => *grid,
            (None, Some(image)) => {
                let Grid([_, rows, columns]) = image.media.vae_grid(image.resolution)?;
                Grid([frames(ANIMATION_FRAMES), rows, columns])
            }
            (None, None) => {
                let (frames, [height, width]) =
                    if self.task == Task::Video { (frames(VIDEO_FRAMES), VIDEO_SIZE) } else { (1, IMAGE_SIZE) };
                let side = |name, usual| (options.count(name).unwrap_or(usual) / LATENT.stride()).max(1);
                Grid([frames, side("height", height), side("width", width)])
            }
        };
        let positions = match latents[..] {
            // The edit of one source lies where that source's latent does.
            [(_, position)] => [position; 2],
            _ => [self.position, self.position - self.prompt.map_or(0, |prompt| self.blocks[prompt].token_count())],
        };
        Ok(Target { grid: check_table(grid)?, positions })
    }
}

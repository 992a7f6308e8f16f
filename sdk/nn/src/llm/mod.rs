//! What language models share: a context, a pass over blocks of it, and a reply a token at a time.

mod embedding;
mod feed;
mod kv_context;
mod network;
mod options;
mod pass;
mod tokens;
mod transcript;

pub use embedding::Embedding;
pub use feed::{Chosen, Feed, LanguageModel, TokenFeed, most_shared_rows};
pub use kv_context::{Fingerprint, KvContext, TOKEN_BITS, token_of};
pub use network::{find_network, sized_by};
pub use options::{check_forced_tokens, integers, refuse_unused, warn_unused};
pub use pass::{Keys, Pass, TokenSharding};
pub use tokens::{ControlTokens, TextLimits, run_tokenizer, special_id, text_ids};
pub use transcript::{Sampling, Transcript, text_tensor, token_tensor};

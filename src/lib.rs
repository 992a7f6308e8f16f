//! The core of rillet. `docs/architecture.md` is the map.
//!
//! The modules form layers, and each imports only from those before it. `tools/check_layers.py` checks that.
//!
//! ```text
//! platform, ffi < device < transport, weights, schema, profile, loader < context < collectives < attention < kv < saved
//!     < host < objects < player < api
//! ```

mod api;
mod attention;
mod collectives;
mod context;
mod device;
mod ffi;
mod host;
mod kv;
mod loader;
mod objects;
mod platform;
mod player;
mod profile;
mod saved;
mod schema;
mod transport;
mod weights;

use rillet_base::lock;

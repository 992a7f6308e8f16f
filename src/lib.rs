//! The core of rillet. `docs/architecture.md` is the map.

mod api;
mod cache;
mod comm;
mod context;
mod device;
mod host;
mod objects;
mod platform;
mod profile;
mod registry;
mod reporter;
mod saved;
mod schema;
mod weights;

use rillet_base::lock;

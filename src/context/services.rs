//! The parts of a runtime that all its contexts share.

use crate::device::Device;
use crate::ffi::Reporter;
use crate::profile::Profile;
use crate::transport::World;
use rillet_abi as abi;
use std::any::Any;
use std::sync::Arc;

pub struct Services {
    /// The table that plugins call back through.
    pub host: &'static abi::Host,
    pub device: Arc<Device>,
    /// None for one rank.
    pub world: Option<World>,
    /// Whether the user allows CUDA graphs.
    pub graphs: bool,
    /// Whether a request whose memory plan does not fit is refused.
    pub strict_memory_plan: bool,
    pub profile: Option<Profile>,
    pub reporter: Reporter,
    /// The services of the layers above the context, such as the attention router. Each layer finds its own by type.
    pub upper_layers: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Services {
    pub fn get<T: Any>(&self) -> &T {
        self.upper_layers.iter().find_map(|service| service.downcast_ref()).expect("a runtime installs every service")
    }
}

impl Drop for Services {
    /// Attention plans and communicators are destroyed with the CUDA context current.
    fn drop(&mut self) {
        let _bound = self.device.bind();
        self.upper_layers.clear();
        self.world = None;
    }
}

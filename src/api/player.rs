use super::handle::{self, Model, Options, Player};
use super::options::given;
use crate::device::Pixels;
use crate::ffi::error::guard;
use crate::player;
use rillet_abi as abi;
use rillet_base::ffi;

/// Starts to play the model's task `stream` with the options in `request`, on a thread of the library's. `options` are the
/// player's own, which `rillet_probe` lists as `player_options`. If the request has `inputs`, the stream follows the frames of
/// `rillet_player_input`. It needs a runtime of one rank. Release it before the process exits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_create(
    model: *const Model,
    request: *const Options,
    options: *const Options,
    player: *mut *mut Player,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(player, || player::Player::create(handle::object(model)?, given(request)?, given(options)?))
    }
}

/// Gives the latest frame that is due, and never waits. Earlier ones that were not taken count as dropped. The clock starts
/// with the first frame that is taken, and the player pauses while two blocks wait. A player that is not `paced` gives every
/// frame in turn. After a fault on the player's thread, this gives the frames that were made before it, and then that error.
/// The thread's log messages reach the callback from here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_take(player: *mut Player, frame: *mut abi::PlayerFrame) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header; `growable` has accepted the struct.
    guard(|| unsafe {
        ffi::growable(frame, "rillet_player_frame")?;
        ffi::write_back(frame, &handle::object(player)?.take()?);
        Ok(())
    })
}

/// Sleeps until a new frame is due, the video has ended or failed, or `seconds` have passed. It is for a reader that has no
/// frame clock of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_wait(player: *mut Player, seconds: f64) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(player) }?.wait(seconds))
}

/// Queues the stream's `updates` for the first block that can have them and still be on time, and never waits. Tensors must be
/// dense and on the host. `change`, which may be NULL, gets the number by which frames tell that they have it. Names, types and
/// ranges are checked now. A change that the stream refuses later is a warning, and is among the description's `refusals`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_steer(
    player: *mut Player,
    updates: *const Options,
    change: *mut i64,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        let number = handle::object(player)?.steer(given(updates)?)?;
        if !change.is_null() {
            change.write(number);
        }
        Ok(())
    })
}

/// Copies frames of any size for the stream's `inputs`, and never waits for the stream. When more come than it can use, the
/// oldest are dropped. A player that is not `paced` drops none, and fails with `RILLET_ERROR_FULL` instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_input(player: *mut Player, pixels: *const abi::Pixels) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        let player = handle::object(player)?;
        player.input(&Pixels::from_abi(&ffi::sized(pixels, "rillet_pixels")?, player.device())?)
    })
}

/// With the option `snapshots`, gives the request with which a new player, or a sampler, goes on from the start of the block
/// that has this frame. The frame must have been taken within the last half second of video.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_snapshot(
    player: *mut Player,
    frame: i64,
    request: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(request, || Ok(handle::object(player)?.snapshot(frame)?.into())) }
}

/// Gives `options` (those in force), `stream` (the sampler's description as of its latest block), `block_seconds` (how long
/// before its first frame a block must start), `refusals`, `warnings`, `failure`, and the counters that `docs/live.md` lists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_describe(
    player: *mut Player,
    description: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(player)?.describe().into())) }
}

/// Stops the thread, also in the middle of a block. On a GPU it waits for two steps at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_player_release(player: *mut Player) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(player) }
}

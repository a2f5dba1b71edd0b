//! Streams, events and graphs.

use std::ffi::c_void;
use std::sync::Arc;

use everyarch_emulator_device::{Code, Context, Error, Event, Graph, Handles, Result, Stream};

use super::device::current;
use super::{Out, check_flags, put};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

static STREAMS: Handles<Stream> = Handles::new("stream");
static EVENTS: Handles<Event> = Handles::new("event");
static GRAPHS: Handles<Graph> = Handles::new("graph");
static EXECUTABLES: Handles<Graph> = Handles::new("executable graph");

/// A stream of the current device.
pub(super) fn stream(handle: usize) -> Result<Arc<Stream>> {
    stream_of(&*current()?, handle)
}

pub(super) fn stream_of(context: &Context, handle: usize) -> Result<Arc<Stream>> {
    let stream = if handle == 0 { context.default_stream() } else { STREAMS.get(handle)? };
    if !context.owns(&stream) {
        return Err(Error::violation(Code::INVALID_HANDLE, "the stream is not the current device's"));
    }
    Ok(stream)
}

runtime_calls! {
    fn hipStreamCreateWithPriority(handle: Out<usize>, flags: u32, _priority: i32) {
        check_flags(flags, STREAM_NON_BLOCKING)?;
        put(handle, STREAMS.insert(current()?.create_stream(flags & STREAM_NON_BLOCKING == 0)))
    }

    fn hipStreamDestroy(handle: usize) {
        STREAMS.remove(handle).map(|stream| stream.destroy())
    }

    fn hipStreamSynchronize(handle: usize) {
        stream(handle)?.synchronize()
    }

    fn hipStreamWaitEvent(handle: usize, awaited: usize, flags: u32) {
        check_flags(flags, 0)?;
        EVENTS.get(awaited)?.hold_back(&stream(handle)?)
    }

    fn hipEventCreateWithFlags(handle: Out<usize>, flags: u32) {
        check_flags(flags, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)?;
        put(handle, EVENTS.insert(Event::new(&*current()?, flags & EVENT_DISABLE_TIMING == 0)))
    }

    fn hipEventDestroy(handle: usize) {
        EVENTS.remove(handle).map(drop)
    }

    fn hipEventRecord(handle: usize, on: usize) {
        EVENTS.get(handle)?.record(&stream(on)?)
    }

    fn hipEventSynchronize(handle: usize) {
        EVENTS.get(handle)?.synchronize()
    }

    fn hipEventQuery(handle: usize) {
        EVENTS.get(handle)?.query()
    }

    fn hipEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        put(milliseconds, EVENTS.get(end)?.milliseconds_since(&*EVENTS.get(start)?)?)
    }

    fn hipStreamBeginCapture(handle: usize, mode: u32) {
        stream(handle)?.begin_capture(mode.try_into()?)
    }

    fn hipStreamEndCapture(handle: usize, graph: Out<usize>) {
        let captured = stream(handle)?.end_capture().map(|graph| GRAPHS.insert(graph));
        put(graph, captured.clone().unwrap_or(0))?;
        captured.map(drop)
    }

    fn hipGraphInstantiate(
        executable: Out<usize>,
        graph: usize,
        _failed_node: *mut c_void,
        _log: *mut u8,
        _log_size: usize,
    ) {
        current()?;
        put(executable, EXECUTABLES.insert(GRAPHS.get(graph)?))
    }

    fn hipGraphLaunch(executable: usize, on: usize) {
        stream(on)?.launch_graph(&*EXECUTABLES.get(executable)?)
    }

    fn hipGraphDestroy(graph: usize) {
        GRAPHS.remove(graph).map(drop)
    }

    fn hipGraphExecDestroy(executable: usize) {
        EXECUTABLES.remove(executable).map(drop)
    }
}

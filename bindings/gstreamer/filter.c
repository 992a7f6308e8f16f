// rilletfilter: a stream that follows an input video.
//
// Frames come out a block at a time, long after they went in, so the source pad has a task of its own. Each output frame gets the
// timestamps of its input frame. The pipeline's clock does the pacing, so the player is not paced.
#include "elements.h"
#include "session.h"

enum { PROP_INPUT = PROP_OWN };

// The reported latency is this much more than the longest delay that was measured, so that jitter does not change it.
#define LATENCY_MARGIN 1.25
// The latency is lowered when the delays of this many frames have all been well below it. The first block's includes warming up.
#define LATENCY_WINDOW 48

struct _GstRilletFilter {
    GstElement parent;
    GstPad *sink, *source;
    Session session;
    // These belong to the thread that gives the input.
    GstVideoInfo input_info;
    GstBuffer *last_input;
    gboolean is_live, has_dropped, has_warned;

    // Guards the rest.
    GMutex lock;
    GCond changed;
    // For each input frame whose output has not been pushed, an empty buffer with its timestamps.
    GQueue pending;
    GstFlowReturn flow;
    GstClockTime latency, longest_delay;
    guint measured_frames;
    // The pending frames whose delay includes a pause.
    guint unmeasured_frames;
};

G_DEFINE_TYPE(GstRilletFilter, gst_rillet_filter, GST_TYPE_ELEMENT)

static void set_flow(GstRilletFilter *self, GstFlowReturn flow) {
    g_mutex_lock(&self->lock);
    self->flow = flow;
    g_cond_broadcast(&self->changed);
    g_mutex_unlock(&self->lock);
}

// It needs the lock. The player gives no sign when it has room again, so the wait is short.
static void wait_a_moment(GstRilletFilter *self) {
    g_cond_wait_until(&self->changed, &self->lock, g_get_monotonic_time() + 2 * G_TIME_SPAN_MILLISECOND);
}

static void report_latency(GstRilletFilter *self, GstClockTime latency) {
    g_mutex_lock(&self->lock);
    self->latency = latency;
    g_mutex_unlock(&self->lock);
    GST_INFO_OBJECT(self, "the latency is %" GST_TIME_FORMAT, GST_TIME_ARGS(latency));
    gst_element_post_message(GST_ELEMENT(self), gst_message_new_latency(GST_OBJECT(self)));
}

// A frame's delay is from its input's arrival until it was decoded: the wait for the rest of its block, and the model's work.
static void measure(GstRilletFilter *self, const rillet_player_frame *frame) {
    const GstClockTime needed = (GstClockTime)(MAX(frame->ready_time - frame->input_time, 0) * GST_SECOND);
    GstClockTime latency = GST_CLOCK_TIME_NONE;
    g_mutex_lock(&self->lock);
    if (self->unmeasured_frames) {
        self->unmeasured_frames--;
    } else {
        self->longest_delay = MAX(self->longest_delay, needed);
        const GstClockTime enough = (GstClockTime)(LATENCY_MARGIN * (double)self->longest_delay);
        const gboolean ends_window = ++self->measured_frames == LATENCY_WINDOW;
        if (needed > self->latency || (ends_window && LATENCY_MARGIN * (double)enough < (double)self->latency)) latency = enough;
        if (ends_window) self->longest_delay = self->measured_frames = 0;
    }
    g_mutex_unlock(&self->lock);
    if (GST_CLOCK_TIME_IS_VALID(latency)) report_latency(self, latency);
}

static GstFlowReturn push_frame(GstRilletFilter *self, const rillet_player_frame *frame) {
    g_mutex_lock(&self->lock);
    GstBuffer *stamps = g_queue_peek_head(&self->pending);
    g_mutex_unlock(&self->lock);
    // The frames that only filled the last block have no input of their own.
    if (!stamps) return GST_FLOW_OK;
    GstBuffer *buffer = session_buffer_of(&self->session, frame);
    if (!buffer) return GST_FLOW_ERROR;
    gst_buffer_copy_into(buffer, stamps, GST_BUFFER_COPY_FLAGS | GST_BUFFER_COPY_TIMESTAMPS, 0, 0);
    if (self->is_live) measure(self, frame);
    const GstFlowReturn flow = gst_pad_push(self->source, buffer);
    if (flow == GST_FLOW_NOT_LINKED || flow == GST_FLOW_NOT_NEGOTIATED) GST_ELEMENT_FLOW_ERROR(self, flow);
    g_mutex_lock(&self->lock);
    gst_buffer_unref(g_queue_pop_head(&self->pending));
    g_cond_broadcast(&self->changed);
    g_mutex_unlock(&self->lock);
    return flow;
}

// One turn of the source pad's task.
static void push_output(void *element) {
    GstRilletFilter *self = element;
    rillet_player_frame frame;
    GstFlowReturn flow = session_take(&self->session, &frame) ? GST_FLOW_OK : GST_FLOW_ERROR;
    if (flow == GST_FLOW_OK && frame.is_new) flow = push_frame(self, &frame);
    if (flow == GST_FLOW_OK && frame.done) flow = GST_FLOW_EOS;
    if (flow == GST_FLOW_OK) return;
    // A camera does not end by itself, and a muxer must still finish its file.
    if (flow != GST_FLOW_FLUSHING) gst_pad_push_event(self->source, gst_event_new_eos());
    gst_pad_pause_task(self->source);
    set_flow(self, flow);
}

// Drops the stream and the frames in it. The next input frame starts a new one.
static void stop_stream(GstRilletFilter *self) {
    gst_pad_stop_task(self->source);
    session_stop(&self->session);
    gst_clear_buffer(&self->last_input);
    g_mutex_lock(&self->lock);
    g_queue_clear_full(&self->pending, (GDestroyNotify)gst_buffer_unref);
    self->unmeasured_frames = 0;
    g_mutex_unlock(&self->lock);
}

// Gives the player a frame, and sets `is_given` unless the player is full. It needs the lock, so that the output cannot overtake its stamps.
static rillet_error *give(GstRilletFilter *self, const GstVideoFrame *frame, gboolean *is_given) {
    const rillet_pixels pixels = {.size = sizeof pixels,
                                  .format = session_pixel_format(&frame->info),
                                  .data = GST_VIDEO_FRAME_PLANE_DATA(frame, 0),
                                  .row_pitch = (size_t)GST_VIDEO_FRAME_PLANE_STRIDE(frame, 0),
                                  .width = GST_VIDEO_FRAME_WIDTH(frame),
                                  .height = GST_VIDEO_FRAME_HEIGHT(frame),
                                  .count = 1};
    rillet_error *error = rillet_player_input(self->session.player, &pixels);
    *is_given = !error;
    if (rillet_error_code(error) == RILLET_ERROR_INVALID_ARGUMENT) return error;
    // Any other error is a full queue, or a failure of the player, which the task reports after the frames that were made before it.
    rillet_error_release(error);
    return NULL;
}

static gboolean map_input(GstRilletFilter *self, GstBuffer *buffer, GstVideoFrame *frame) {
    if (gst_video_frame_map(frame, &self->input_info, buffer, GST_MAP_READ)) return TRUE;
    GST_ELEMENT_ERROR(self, STREAM, FORMAT, ("a buffer does not hold the frame that its caps describe"), (NULL));
    return FALSE;
}

// Pushes the output of every frame that has come in, and ends the stream. The last frame is repeated to fill its block.
static void drain(GstRilletFilter *self) {
    GstVideoFrame frame;
    if (!self->last_input) return;
    if (map_input(self, self->last_input, &frame)) {
        g_mutex_lock(&self->lock);
        for (gboolean is_given; self->flow == GST_FLOW_OK && self->pending.length;) {
            rillet_error_release(give(self, &frame, &is_given));
            if (!is_given) wait_a_moment(self);
        }
        g_mutex_unlock(&self->lock);
        gst_video_frame_unmap(&frame);
    }
    stop_stream(self);
}

// Agrees on the output's caps, which have the input's frame rate and any size. Caps that still suit are kept, and so is their stream.
static gboolean negotiate(GstRilletFilter *self) {
    GstCaps *own = gst_caps_make_writable(gst_pad_get_pad_template_caps(self->source));
    gst_caps_set_simple(own, "framerate", GST_TYPE_FRACTION, self->input_info.fps_n, self->input_info.fps_d, NULL);
    GstCaps *caps = gst_pad_peer_query_caps(self->source, own), *current = gst_pad_get_current_caps(self->source);
    gboolean is_agreed = current && gst_caps_can_intersect(current, caps);
    if (!is_agreed && !gst_caps_is_empty(caps)) {
        GstVideoInfo info;
        drain(self);
        caps = session_fixate(&self->session, caps);
        is_agreed = caps && gst_video_info_from_caps(&info, caps) && session_play(&self->session, &info) &&
                    gst_pad_set_caps(self->source, caps);
    }
    if (!is_agreed) gst_pad_mark_reconfigure(self->source);
    gst_clear_caps(&caps);
    gst_clear_caps(&current);
    gst_caps_unref(own);
    return is_agreed;
}

static gboolean start_stream(GstRilletFilter *self) {
    const GstVideoInfo info = self->session.info;
    if (!session_play(&self->session, &info)) return FALSE;
    GstQuery *query = gst_query_new_latency();
    self->is_live = FALSE;
    if (gst_pad_peer_query(self->sink, query)) gst_query_parse_latency(query, &self->is_live, NULL, NULL);
    gst_query_unref(query);
    // Until a delay has been measured, only the wait for a block's input is known.
    const guint64 block_frames = (guint64)session_stream_number(&self->session, "frames_needed");
    if (self->is_live && !self->latency && info.fps_n)
        report_latency(self, gst_util_uint64_scale(block_frames, GST_SECOND * (guint64)info.fps_d, (guint64)info.fps_n));
    return gst_pad_start_task(self->source, push_output, self, NULL);
}

// A live source cannot wait, so its frame is dropped if the player is full.
static GstFlowReturn enqueue(GstRilletFilter *self, GstBuffer *buffer) {
    GstVideoFrame frame;
    rillet_error *error = NULL;
    gboolean is_given = FALSE;
    if (!map_input(self, buffer, &frame)) return GST_FLOW_ERROR;
    g_mutex_lock(&self->lock);
    while (self->flow == GST_FLOW_OK && !(error = give(self, &frame, &is_given)) && !is_given && !self->is_live) wait_a_moment(self);
    if (is_given) {
        GstBuffer *stamps = gst_buffer_new();
        gst_buffer_copy_into(stamps, buffer, GST_BUFFER_COPY_TIMESTAMPS, 0, (gsize)-1);
        if (self->has_dropped || GST_BUFFER_IS_DISCONT(buffer)) GST_BUFFER_FLAG_SET(stamps, GST_BUFFER_FLAG_DISCONT);
        g_queue_push_tail(&self->pending, stamps);
    }
    const GstFlowReturn flow = self->flow;
    g_mutex_unlock(&self->lock);
    gst_video_frame_unmap(&frame);
    gst_buffer_replace(&self->last_input, buffer);
    if (!session_check(&self->session, error)) return GST_FLOW_ERROR;
    self->has_dropped = flow == GST_FLOW_OK && !is_given;
    if (self->has_dropped && !self->has_warned) {
        GST_ELEMENT_WARNING(self, CORE, CLOCK, ("input frames are dropped, since they come faster than the model takes them"), (NULL));
        self->has_warned = TRUE;
    }
    return flow;
}

static GstFlowReturn chain(G_GNUC_UNUSED GstPad *pad, GstObject *parent, GstBuffer *buffer) {
    GstRilletFilter *self = GST_RILLET_FILTER(parent);
    g_mutex_lock(&self->lock);
    GstFlowReturn flow = self->flow;
    g_mutex_unlock(&self->lock);
    if (flow == GST_FLOW_OK && !self->input_info.finfo) flow = GST_FLOW_NOT_NEGOTIATED;
    if (flow == GST_FLOW_OK && gst_pad_check_reconfigure(self->source) && !negotiate(self))
        flow = GST_PAD_IS_FLUSHING(self->source) ? GST_FLOW_FLUSHING : GST_FLOW_NOT_NEGOTIATED;
    if (flow == GST_FLOW_OK && !self->last_input && !start_stream(self)) flow = GST_FLOW_ERROR;
    if (flow == GST_FLOW_OK) flow = enqueue(self, buffer);
    gst_buffer_unref(buffer);
    return flow;
}

// The player scales each input frame by itself, so a new size or format does not interrupt the stream.
static gboolean take_caps(GstRilletFilter *self, GstEvent *event) {
    GstCaps *caps;
    GstVideoInfo info;
    gst_event_parse_caps(event, &caps);
    const gboolean is_video = gst_video_info_from_caps(&info, caps);
    gst_event_unref(event);
    if (!is_video) return FALSE;
    if (info.fps_n != self->input_info.fps_n || info.fps_d != self->input_info.fps_d) drain(self);
    if (self->last_input) {
        // The frame that fills the last block must match the caps.
        GstBuffer *black = gst_buffer_new_wrapped(g_malloc0(info.size), info.size);
        gst_buffer_replace(&self->last_input, black);
        gst_buffer_unref(black);
    }
    self->input_info = info;
    return negotiate(self);
}

static gboolean on_sink_event(GstPad *pad, GstObject *parent, GstEvent *event) {
    GstRilletFilter *self = GST_RILLET_FILTER(parent);
    switch (GST_EVENT_TYPE(event)) {
    case GST_EVENT_CAPS: return take_caps(self, event);
    case GST_EVENT_FLUSH_START: set_flow(self, GST_FLOW_FLUSHING); break;
    case GST_EVENT_FLUSH_STOP:
        stop_stream(self);
        set_flow(self, GST_FLOW_OK);
        break;
    // These must not overtake the frames that came before them.
    case GST_EVENT_STREAM_START:
    case GST_EVENT_SEGMENT:
    case GST_EVENT_SEGMENT_DONE:
    case GST_EVENT_EOS: drain(self); break;
    case GST_EVENT_GAP:
        if (!self->last_input) break;
        gst_event_unref(event);
        return TRUE;
    default: break;
    }
    return gst_pad_event_default(pad, parent, event);
}

static gboolean on_source_query(GstPad *pad, GstObject *parent, GstQuery *query) {
    GstRilletFilter *self = GST_RILLET_FILTER(parent);
    if (!gst_pad_query_default(pad, parent, query)) return FALSE;
    if (GST_QUERY_TYPE(query) == GST_QUERY_LATENCY) {
        gboolean is_live;
        GstClockTime least, most;
        gst_query_parse_latency(query, &is_live, &least, &most);
        g_mutex_lock(&self->lock);
        gst_query_set_latency(query, is_live, least + self->latency, GST_CLOCK_TIME_IS_VALID(most) ? most + self->latency : most);
        g_mutex_unlock(&self->lock);
    }
    return TRUE;
}

static gboolean activate_source(GstPad *pad, GstObject *parent, GstPadMode mode, gboolean is_active) {
    set_flow(GST_RILLET_FILTER(parent), is_active ? GST_FLOW_OK : GST_FLOW_FLUSHING);
    return mode == GST_PAD_MODE_PUSH && (is_active || gst_pad_stop_task(pad));
}

static GstStateChangeReturn change_state(GstElement *element, GstStateChange change) {
    GstRilletFilter *self = GST_RILLET_FILTER(element);
    if (change == GST_STATE_CHANGE_READY_TO_PAUSED) {
        self->input_info = (GstVideoInfo){0};
        self->latency = self->longest_delay = self->measured_frames = 0;
        self->has_dropped = self->has_warned = FALSE;
        if (!session_open(&self->session, self->source)) return GST_STATE_CHANGE_FAILURE;
    } else if (change == GST_STATE_CHANGE_PAUSED_TO_PLAYING || change == GST_STATE_CHANGE_PLAYING_TO_PAUSED) {
        g_mutex_lock(&self->lock);
        self->unmeasured_frames = self->pending.length;
        g_mutex_unlock(&self->lock);
    }
    const GstStateChangeReturn outcome = GST_ELEMENT_CLASS(gst_rillet_filter_parent_class)->change_state(element, change);
    if (change == GST_STATE_CHANGE_PAUSED_TO_READY) {
        stop_stream(self);
        session_close(&self->session);
    }
    return outcome;
}

static void set_property(GObject *object, guint property, const GValue *value, G_GNUC_UNUSED GParamSpec *spec) {
    Session *session = &GST_RILLET_FILTER(object)->session;
    if (property != PROP_INPUT) {
        session_set_property(session, property, value);
        return;
    }
    g_mutex_lock(&session->lock);
    g_free(session->input);
    session->input = g_strdup(g_value_get_string(value) ? g_value_get_string(value) : "video");
    g_mutex_unlock(&session->lock);
}

static void get_property(GObject *object, guint property, GValue *value, GParamSpec *spec) {
    Session *session = &GST_RILLET_FILTER(object)->session;
    if (property != PROP_INPUT) {
        session_get_property(session, property, value, spec);
        return;
    }
    g_mutex_lock(&session->lock);
    g_value_set_string(value, session->input);
    g_mutex_unlock(&session->lock);
}

static void finalize(GObject *object) {
    GstRilletFilter *self = GST_RILLET_FILTER(object);
    session_clear(&self->session);
    g_mutex_clear(&self->lock);
    g_cond_clear(&self->changed);
    G_OBJECT_CLASS(gst_rillet_filter_parent_class)->finalize(object);
}

static GstPad *add_pad(GstElement *element, const char *name) {
    GstPad *pad = gst_pad_new_from_template(gst_element_get_pad_template(element, name), name);
    gst_element_add_pad(element, pad);
    return pad;
}

static void gst_rillet_filter_init(GstRilletFilter *self) {
    session_init(&self->session, GST_ELEMENT(self));
    g_mutex_init(&self->lock);
    g_cond_init(&self->changed);
    self->sink = add_pad(GST_ELEMENT(self), "sink");
    self->source = add_pad(GST_ELEMENT(self), "src");
    gst_pad_set_chain_function(self->sink, chain);
    gst_pad_set_event_function(self->sink, on_sink_event);
    gst_pad_set_query_function(self->source, on_source_query);
    gst_pad_set_activatemode_function(self->source, activate_source);
}

static void gst_rillet_filter_class_init(GstRilletFilterClass *class) {
    static GstStaticPadTemplate sink = GST_STATIC_PAD_TEMPLATE("sink", GST_PAD_SINK, GST_PAD_ALWAYS, GST_STATIC_CAPS(SESSION_CAPS));
    static GstStaticPadTemplate source =
        GST_STATIC_PAD_TEMPLATE("src", GST_PAD_SRC, GST_PAD_ALWAYS, GST_STATIC_CAPS(SESSION_CAPS ", pixel-aspect-ratio = 1/1"));
    GObjectClass *object = G_OBJECT_CLASS(class);
    GstElementClass *element = GST_ELEMENT_CLASS(class);
    object->set_property = set_property;
    object->get_property = get_property;
    object->finalize = finalize;
    session_install_properties(object, TRUE);
    g_object_class_install_property(object, PROP_INPUT,
                                    g_param_spec_string("input", "Input", "What the frames are: `video` to redraw, or `control` to follow", "video",
                                                        G_PARAM_READWRITE | G_PARAM_CONSTRUCT | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY));
    gst_element_class_add_static_pad_template(element, &sink);
    gst_element_class_add_static_pad_template(element, &source);
    gst_element_class_set_static_metadata(element, "rillet filter", "Filter/Effect/Video", "Redraws a video by a prompt", "rillet");
    element->change_state = change_state;
}

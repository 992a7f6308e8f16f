// rilletsrc: a stream with no input.
//
// A live source has a paced player, which makes each block as late as it can, and stamps a frame with the time at which it was due.
// Any other makes every frame as fast as the pipeline takes them, and stamps a frame by its number.
#include "elements.h"
#include "session.h"

enum { PROP_IS_LIVE = PROP_OWN };

// A frame is pushed as it falls due, so the latency is only for waking the thread and copying the frame.
#define LIVE_LATENCY (20 * GST_MSECOND)

struct _GstRilletSrc {
    GstPushSrc parent;
    Session session;
    GstVideoInfo info;
    // The time of the player's first frame. It is 0 until a change of caps starts a new video.
    GstClockTime origin;
    // The time of the next buffer. A seek sets it, and the frames before it are made and dropped.
    GstClockTime position;
    // The number of the frame that the player gives next.
    gint64 next_frame;
    gint is_flushing;
};

G_DEFINE_TYPE(GstRilletSrc, gst_rillet_src, GST_TYPE_PUSH_SRC)

static GstClockTime time_of(GstRilletSrc *self, gint64 frame) {
    return self->origin + gst_util_uint64_scale((guint64)frame, GST_SECOND * (guint64)self->info.fps_d, (guint64)self->info.fps_n);
}

static gboolean start(GstBaseSrc *base) {
    GstRilletSrc *self = GST_RILLET_SRC(base);
    self->origin = self->position = 0;
    self->next_frame = 0;
    self->session.is_paced = gst_base_src_is_live(base);
    return session_open(&self->session, base->srcpad);
}

static gboolean stop(GstBaseSrc *base) {
    session_close(&GST_RILLET_SRC(base)->session);
    return TRUE;
}

static gboolean negotiate(GstBaseSrc *base) {
    GstRilletSrc *self = GST_RILLET_SRC(base);
    GstCaps *own = gst_pad_get_pad_template_caps(base->srcpad), *caps = gst_pad_peer_query_caps(base->srcpad, own);
    GstCaps *current = gst_pad_get_current_caps(base->srcpad);
    // Other caps would start the video again.
    if (current && gst_caps_can_intersect(current, caps)) gst_caps_replace(&caps, current);
    if (!gst_caps_is_empty(caps)) caps = session_fixate(&self->session, caps);
    const gboolean is_agreed = caps && !gst_caps_is_empty(caps) && gst_base_src_set_caps(base, caps);
    gst_clear_caps(&caps);
    gst_clear_caps(&current);
    gst_caps_unref(own);
    return is_agreed;
}

static gboolean set_caps(GstBaseSrc *base, GstCaps *caps) {
    GstRilletSrc *self = GST_RILLET_SRC(base);
    if (!gst_video_info_from_caps(&self->info, caps)) return FALSE;
    if (self->next_frame && !session_plays(&self->session, &self->info)) {
        self->origin = self->position;
        self->next_frame = 0;
    }
    return session_play(&self->session, &self->info);
}

static gboolean is_seekable(GstBaseSrc *base) { return !gst_base_src_is_live(base); }

// A stream only goes forwards, so an earlier frame is reached by making the video again.
static gboolean do_seek(GstBaseSrc *base, GstSegment *segment) {
    GstRilletSrc *self = GST_RILLET_SRC(base);
    if (segment->rate < 0) return FALSE;
    if (self->next_frame && segment->start < time_of(self, self->next_frame)) {
        session_stop(&self->session);
        self->origin = 0;
        self->next_frame = 0;
    }
    self->position = segment->time = segment->start;
    return TRUE;
}

static gboolean unlock(GstBaseSrc *base) {
    g_atomic_int_set(&GST_RILLET_SRC(base)->is_flushing, TRUE);
    return TRUE;
}

static gboolean unlock_stop(GstBaseSrc *base) {
    g_atomic_int_set(&GST_RILLET_SRC(base)->is_flushing, FALSE);
    return TRUE;
}

static gboolean query(GstBaseSrc *base, GstQuery *query) {
    if (GST_QUERY_TYPE(query) != GST_QUERY_LATENCY || !gst_base_src_is_live(base))
        return GST_BASE_SRC_CLASS(gst_rillet_src_parent_class)->query(base, query);
    // A sink that waits longer makes the player drop frames, and never holds up anything upstream.
    gst_query_set_latency(query, TRUE, LIVE_LATENCY, GST_CLOCK_TIME_NONE);
    return TRUE;
}

// The pipeline's running time when the frame was due.
static GstClockTime live_time_of(GstRilletSrc *self, const rillet_player_frame *frame) {
    const GstClockTime now = gst_element_get_current_running_time(GST_ELEMENT(self));
    const GstClockTime age = (GstClockTime)(MAX(frame->now - frame->time, 0) * GST_SECOND);
    return GST_CLOCK_TIME_IS_VALID(now) ? MAX(now - MIN(age, now), self->position) : self->position;
}

static GstFlowReturn create(GstPushSrc *source, GstBuffer **buffer) {
    GstRilletSrc *self = GST_RILLET_SRC(source);
    const gboolean is_live = self->session.is_paced;
    if (!session_play(&self->session, &self->info)) return GST_FLOW_ERROR;
    for (rillet_player_frame frame;;) {
        if (g_atomic_int_get(&self->is_flushing)) return GST_FLOW_FLUSHING;
        // The running time stands still during a pause, and the clock does not.
        const GstFlowReturn flow = is_live ? gst_base_src_wait_playing(GST_BASE_SRC(self)) : GST_FLOW_OK;
        if (flow != GST_FLOW_OK) return flow;
        if (!session_take(&self->session, &frame)) return GST_FLOW_ERROR;
        if (!frame.is_new && frame.done) return GST_FLOW_EOS;
        if (!frame.is_new) continue;

        const gboolean follows = frame.index == self->next_frame;
        const GstClockTime begin = time_of(self, frame.index), end = time_of(self, self->next_frame = frame.index + 1);
        if (!is_live && end <= self->position) continue;
        if (!(*buffer = session_buffer_of(&self->session, &frame))) return GST_FLOW_ERROR;
        GST_BUFFER_PTS(*buffer) = is_live ? live_time_of(self, &frame) : begin;
        GST_BUFFER_DURATION(*buffer) = end - begin;
        GST_BUFFER_OFFSET(*buffer) = (guint64)frame.index;
        GST_BUFFER_OFFSET_END(*buffer) = (guint64)frame.index + 1;
        if (!follows) GST_BUFFER_FLAG_SET(*buffer, GST_BUFFER_FLAG_DISCONT);
        // A frame that fell due during a pause would have the last one's time, which a muxer refuses.
        self->position = is_live ? GST_BUFFER_PTS(*buffer) + (end - begin) / 2 : end;
        return GST_FLOW_OK;
    }
}

static void set_property(GObject *object, guint property, const GValue *value, G_GNUC_UNUSED GParamSpec *spec) {
    if (property == PROP_IS_LIVE) {
        gst_base_src_set_live(GST_BASE_SRC(object), g_value_get_boolean(value));
    } else {
        session_set_property(&GST_RILLET_SRC(object)->session, property, value);
    }
}

static void get_property(GObject *object, guint property, GValue *value, GParamSpec *spec) {
    if (property == PROP_IS_LIVE) {
        g_value_set_boolean(value, gst_base_src_is_live(GST_BASE_SRC(object)));
    } else {
        session_get_property(&GST_RILLET_SRC(object)->session, property, value, spec);
    }
}

static void finalize(GObject *object) {
    session_clear(&GST_RILLET_SRC(object)->session);
    G_OBJECT_CLASS(gst_rillet_src_parent_class)->finalize(object);
}

static void gst_rillet_src_init(GstRilletSrc *self) {
    session_init(&self->session, GST_ELEMENT(self));
    gst_base_src_set_format(GST_BASE_SRC(self), GST_FORMAT_TIME);
}

static void gst_rillet_src_class_init(GstRilletSrcClass *class) {
    static GstStaticPadTemplate pad = GST_STATIC_PAD_TEMPLATE(
        "src", GST_PAD_SRC, GST_PAD_ALWAYS, GST_STATIC_CAPS(SESSION_CAPS ", framerate = (fraction) [1/100, 10000/1], pixel-aspect-ratio = 1/1"));
    GObjectClass *object = G_OBJECT_CLASS(class);
    GstBaseSrcClass *base = GST_BASE_SRC_CLASS(class);
    object->set_property = set_property;
    object->get_property = get_property;
    object->finalize = finalize;
    session_install_properties(object, FALSE);
    g_object_class_install_property(object, PROP_IS_LIVE,
                                    g_param_spec_boolean("is-live", "Is live", "Play by the clock, so that changes show soon", FALSE,
                                                         G_PARAM_READWRITE | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY));
    gst_element_class_add_static_pad_template(GST_ELEMENT_CLASS(class), &pad);
    gst_element_class_set_static_metadata(GST_ELEMENT_CLASS(class), "rillet source", "Source/Video", "Generates video from a prompt", "rillet");
    base->start = start;
    base->stop = stop;
    base->negotiate = negotiate;
    base->set_caps = set_caps;
    base->is_seekable = is_seekable;
    base->do_seek = do_seek;
    base->unlock = unlock;
    base->unlock_stop = unlock_stop;
    base->query = query;
    GST_PUSH_SRC_CLASS(class)->create = create;
}

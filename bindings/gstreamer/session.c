#include "session.h"

#include "elements.h"

#include <string.h>

// The library's name for each property that is one of its options.
static const char *const OPTION_NAMES[PROP_OWN] = {
    [PROP_DEVICE] = "device", [PROP_PRECISION] = "precision", [PROP_PROMPT] = "prompt",
    [PROP_SEED] = "seed",     [PROP_STRENGTH] = "strength",   [PROP_CONTROL_SCALE] = "control_scale",
};

void session_install_properties(GObjectClass *object_class, gboolean has_input) {
    const GParamFlags fixed = G_PARAM_READWRITE | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY;
    const GParamFlags live = G_PARAM_READWRITE | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_PLAYING;
    GParamSpec *specs[PROP_OWN] = {
        [PROP_MODEL] = g_param_spec_string("model", "Model", "The model's folder, or a weight file in it", NULL, fixed),
        [PROP_DEVICE] = g_param_spec_string("device", "Device", "cpu or cuda[:N]; a GPU if one works unless given", NULL, fixed),
        [PROP_PRECISION] = g_param_spec_string("precision", "Precision", "Such as bf16 or int8", NULL, fixed),
        [PROP_RUNTIME_OPTIONS] = g_param_spec_string("runtime-options", "Runtime options", "A JSON object for the runtime", NULL, fixed),
        [PROP_LOAD_OPTIONS] = g_param_spec_string("load-options", "Load options", "A JSON object for loading the model", NULL, fixed),
        [PROP_OPTIONS] = g_param_spec_string("options", "Options", "A JSON object for the task `stream`", NULL, fixed),
        [PROP_PROMPT] = g_param_spec_string("prompt", "Prompt", "What to show", NULL, live),
        [PROP_SEED] = g_param_spec_int64("seed", "Seed", "Seeds the noise", G_MININT64, G_MAXINT64, 0, live),
        [PROP_UPDATES] = g_param_spec_string("updates", "Updates", "A JSON object of the stream's updates, which is sent once", NULL,
                                             live & ~G_PARAM_READABLE),
    };
    if (has_input) {
        specs[PROP_STRENGTH] = g_param_spec_double(
            "strength", "Strength", "From 0 to 1, how far the video may depart from its input; -1 is the model's default", -1, 1, -1, live);
        specs[PROP_CONTROL_SCALE] = g_param_spec_double(
            "control-scale", "Control scale", "How closely the video follows a control input; -1 is the model's default", -1, 4, -1, live);
    }
    for (guint property = 1; property < PROP_OWN; property++)
        if (specs[property]) g_object_class_install_property(object_class, property, specs[property]);
}

void session_init(Session *self, GstElement *element) {
    self->element = element;
    g_mutex_init(&self->lock);
}

void session_clear(Session *self) {
    session_close(self);
    for (guint property = 1; property < PROP_OWN; property++) g_value_unset(&self->values[property]);
    g_free(self->input);
    g_mutex_clear(&self->lock);
}

gboolean session_check(Session *self, rillet_error *error) {
    if (!error) return TRUE;
    const char *message = rillet_error_message(error);
    switch (rillet_error_code(error)) {
    case RILLET_ERROR_NOT_FOUND: GST_ELEMENT_ERROR(self->element, RESOURCE, NOT_FOUND, ("%s", message), (NULL)); break;
    case RILLET_ERROR_BAD_FILE:
    case RILLET_ERROR_IO: GST_ELEMENT_ERROR(self->element, RESOURCE, READ, ("%s", message), (NULL)); break;
    case RILLET_ERROR_INVALID_ARGUMENT: GST_ELEMENT_ERROR(self->element, LIBRARY, SETTINGS, ("%s", message), (NULL)); break;
    default: GST_ELEMENT_ERROR(self->element, LIBRARY, FAILED, ("%s", message), (NULL));
    }
    rillet_error_release(error);
    return FALSE;
}

// The video goes on without a change that is refused.
static void warn_of(Session *self, rillet_error *error) {
    if (error) GST_ELEMENT_WARNING(self->element, LIBRARY, SETTINGS, ("%s", rillet_error_message(error)), (NULL));
    rillet_error_release(error);
}

static void on_log(void *element, int32_t level, const char *message) {
    if (level == RILLET_LOG_WARNING) {
        GST_ELEMENT_WARNING(element, LIBRARY, SETTINGS, ("%s", message), (NULL));
    } else {
        GST_INFO_OBJECT(element, "%s", message);
    }
}

// Makes options of the properties whose bits are in `wanted`. A JSON object comes first, so a property of its own wins. It needs the lock.
static rillet_error *options_of(Session *self, guint wanted, rillet_options **options) {
    rillet_error *error = rillet_options_create(options);
    for (guint pass = 0; pass < 2; pass++) {
        for (guint property = 1; property < PROP_OWN && !error; property++) {
            const GValue *value = &self->values[property];
            const char *name = OPTION_NAMES[property];
            if (!(wanted & 1u << property) || (name != NULL) != pass) continue;
            if (G_VALUE_HOLDS_INT64(value)) {
                error = rillet_options_set_int(*options, name, g_value_get_int64(value));
            } else if (G_VALUE_HOLDS_DOUBLE(value) && g_value_get_double(value) >= 0) {
                error = rillet_options_set_float(*options, name, g_value_get_double(value));
            } else if (G_VALUE_HOLDS_STRING(value) && g_value_get_string(value)) {
                error = (name ? rillet_options_set_string : rillet_options_set_json)(*options, name, g_value_get_string(value));
            }
        }
    }
    return error;
}

// Gives the player the live properties that it has not had. It needs the lock.
static rillet_error *steer(Session *self) {
    if (!self->player || !self->unsent) return NULL;
    rillet_options *updates = NULL;
    rillet_error *error = options_of(self, self->unsent, &updates);
    if (!error) error = rillet_player_steer(self->player, updates, NULL);
    rillet_options_release(updates);
    self->unsent = 0;
    return error;
}

void session_set_property(Session *self, Property property, const GValue *value) {
    g_mutex_lock(&self->lock);
    g_value_unset(&self->values[property]);
    g_value_copy(value, g_value_init(&self->values[property], G_VALUE_TYPE(value)));
    if (property >= PROP_PROMPT) self->unsent |= 1u << property;
    rillet_error *error = steer(self);
    g_mutex_unlock(&self->lock);
    warn_of(self, error);
}

void session_get_property(Session *self, Property property, GValue *value, GParamSpec *spec) {
    g_mutex_lock(&self->lock);
    g_value_copy(G_IS_VALUE(&self->values[property]) ? &self->values[property] : g_param_spec_get_default_value(spec), value);
    g_mutex_unlock(&self->lock);
}

static gboolean load(Session *self) {
    rillet_options *runtime_options = NULL, *load_options = NULL;
    rillet_runtime *runtime = NULL;
    g_mutex_lock(&self->lock);
    gchar *path = G_IS_VALUE(&self->values[PROP_MODEL]) ? g_value_dup_string(&self->values[PROP_MODEL]) : NULL;
    rillet_error *error = options_of(self, 1u << PROP_RUNTIME_OPTIONS | 1u << PROP_DEVICE, &runtime_options);
    if (!error) error = options_of(self, 1u << PROP_LOAD_OPTIONS | 1u << PROP_PRECISION, &load_options);
    g_mutex_unlock(&self->lock);

    const rillet_callbacks callbacks = {.size = sizeof callbacks, .user = self->element, .log = on_log};
    if (!path) GST_ELEMENT_ERROR(self->element, RESOURCE, NOT_FOUND, ("the property `model` is not set"), (NULL));
    if (path && !error) error = rillet_runtime_create(runtime_options, &callbacks, &runtime);
    if (path && !error) error = rillet_model_load(runtime, path, load_options, &self->model);
    rillet_runtime_release(runtime);
    rillet_options_release(runtime_options);
    rillet_options_release(load_options);
    g_free(path);
    return session_check(self, error) && self->model;
}

void session_close(Session *self) {
    session_stop(self);
    g_clear_pointer(&self->model, rillet_model_release);
}

void session_stop(Session *self) {
    g_mutex_lock(&self->lock);
    rillet_player *player = g_steal_pointer(&self->player);
    g_mutex_unlock(&self->lock);
    rillet_player_release(player);
}

guint32 session_pixel_format(const GstVideoInfo *info) {
    if (GST_VIDEO_INFO_FORMAT(info) == GST_VIDEO_FORMAT_RGB) return RILLET_FORMAT_RGB8;
    return GST_VIDEO_INFO_COMP_POFFSET(info, GST_VIDEO_COMP_R) == 0 ? RILLET_FORMAT_RGBA8 : RILLET_FORMAT_BGRA8;
}

gint64 session_stream_number(Session *self, const char *name) {
    rillet_options *description = NULL, *stream = NULL;
    int64_t number = 0;
    rillet_error *error = rillet_player_describe(self->player, &description);
    if (!error) error = rillet_options_get_map(description, "stream", &stream);
    if (!error) error = rillet_options_get_int(stream, name, &number);
    rillet_error_release(error);
    rillet_options_release(stream);
    rillet_options_release(description);
    return number;
}

static int model_fps(Session *self) {
    rillet_options *description = NULL;
    int64_t fps = 0;
    rillet_error *error = rillet_model_describe(self->model, &description);
    if (!error) error = rillet_options_get_int(description, "fps", &fps);
    rillet_error_release(error);
    rillet_options_release(description);
    return (int)CLAMP(fps, 1, G_MAXINT);
}

static rillet_error *set_input(rillet_options *request, const char *input) {
    gchar *escaped = g_strescape(input, NULL), *list = g_strdup_printf("[\"%s\"]", escaped);
    rillet_error *error = rillet_options_set_json(request, "inputs", list);
    g_free(escaped);
    g_free(list);
    return error;
}

// Starts a player with this format and rate. Without `has_size` the model chooses the size.
static gboolean start(Session *self, const GstVideoInfo *info, gboolean has_size) {
    static const char *const FORMAT_NAMES[] = {[RILLET_FORMAT_RGB8] = "rgb8", [RILLET_FORMAT_RGBA8] = "rgba8", [RILLET_FORMAT_BGRA8] = "bgra8"};
    rillet_options *request = NULL, *options = NULL;
    rillet_player *player = NULL;
    session_stop(self);
    g_mutex_lock(&self->lock);
    const guint controls = 1u << PROP_PROMPT | 1u << PROP_SEED | 1u << PROP_STRENGTH | 1u << PROP_CONTROL_SCALE;
    rillet_error *error = options_of(self, 1u << PROP_OPTIONS | controls, &request);
    if (!error && self->input) error = set_input(request, self->input);
    self->unsent &= ~controls;
    g_mutex_unlock(&self->lock);

    if (!error && has_size) error = rillet_options_set_int(request, "width", info->width);
    if (!error && has_size) error = rillet_options_set_int(request, "height", info->height);
    if (!error) error = rillet_options_create(&options);
    if (!error) error = rillet_options_set_string(options, "format", FORMAT_NAMES[session_pixel_format(info)]);
    if (!error) error = rillet_options_set_bool(options, "paced", self->is_paced);
    if (!error && info->fps_n) error = rillet_options_set_float(options, "fps", (double)info->fps_n / info->fps_d);
    if (!error) error = rillet_player_create(self->model, request, options, &player);
    rillet_options_release(request);
    rillet_options_release(options);
    if (!session_check(self, error)) return FALSE;

    g_mutex_lock(&self->lock);
    self->player = player;
    error = steer(self);
    g_mutex_unlock(&self->lock);
    warn_of(self, error);
    self->info = *info;
    self->info.width = (int)session_stream_number(self, "width");
    self->info.height = (int)session_stream_number(self, "height");
    return TRUE;
}

gboolean session_plays(const Session *self, const GstVideoInfo *info) {
    const GstVideoInfo *own = &self->info;
    // A stream with an input has no rate of its own.
    return self->player && own->finfo == info->finfo && own->width == info->width && own->height == info->height &&
           (self->input || (own->fps_n == info->fps_n && own->fps_d == info->fps_d));
}

gboolean session_play(Session *self, const GstVideoInfo *info) {
    if (!session_plays(self, info) && !start(self, info, TRUE)) return FALSE;
    if (!session_plays(self, info)) {
        GST_ELEMENT_ERROR(self->element, CORE, NEGOTIATION,
                          ("the model makes %dx%d when it is asked for %dx%d; put videoscale after this element", self->info.width,
                           self->info.height, info->width, info->height), (NULL));
        session_stop(self);
        return FALSE;
    }
    self->info = *info;
    return TRUE;
}

GstCaps *session_fixate(Session *self, GstCaps *allowed) {
    GstCaps *caps = gst_caps_make_writable(gst_caps_truncate(allowed));
    GstStructure *fields = gst_caps_get_structure(caps, 0);
    GstVideoInfo info;
    int side;
    gst_structure_fixate_field_nearest_fraction(fields, "framerate", model_fps(self), 1);
    if (self->player) gst_structure_fixate_field_string(fields, "format", GST_VIDEO_INFO_NAME(&self->info));
    if (!self->player && !(gst_structure_get_int(fields, "width", &side) && gst_structure_get_int(fields, "height", &side))) {
        GstCaps *sizeless = gst_caps_fixate(gst_caps_copy(caps));
        const gboolean has_started = gst_video_info_from_caps(&info, sizeless) && start(self, &info, FALSE);
        gst_caps_unref(sizeless);
        if (!has_started) {
            gst_caps_unref(caps);
            return NULL;
        }
    }
    gst_structure_fixate_field_nearest_int(fields, "width", self->info.width);
    gst_structure_fixate_field_nearest_int(fields, "height", self->info.height);
    return gst_caps_fixate(caps);
}

gboolean session_open(Session *self, GstPad *source) {
    GstCaps *own = gst_pad_get_pad_template_caps(source), *caps = gst_pad_peer_query_caps(source, own);
    GstVideoInfo info;
    gboolean is_open = load(self);
    if (is_open && !gst_caps_is_empty(caps))
        is_open = (caps = session_fixate(self, caps)) && gst_video_info_from_caps(&info, caps) && session_play(self, &info);
    if (!is_open) session_close(self);
    gst_clear_caps(&caps);
    gst_caps_unref(own);
    return is_open;
}

gboolean session_take(Session *self, rillet_player_frame *frame) {
    *frame = (rillet_player_frame){.size = sizeof *frame};
    return session_check(self, rillet_player_wait(self->player, SESSION_POLL_SECONDS)) &&
           session_check(self, rillet_player_take(self->player, frame));
}

GstBuffer *session_buffer_of(Session *self, const rillet_player_frame *frame) {
    const GstVideoInfo *info = &self->info;
    if (frame->width != info->width || frame->height != info->height) {
        GST_ELEMENT_ERROR(self->element, STREAM, FORMAT,
                          ("the model described %dx%d, and made %dx%d", info->width, info->height, frame->width, frame->height), (NULL));
        return NULL;
    }
    // GStreamer pads each row to four bytes.
    const gsize stride = (gsize)info->stride[0], row_bytes = (gsize)info->width * (gsize)GST_VIDEO_INFO_COMP_PSTRIDE(info, 0);
    guint8 *pixels = g_malloc0(info->size);
    for (gsize row = 0; row < (gsize)info->height; row++)
        memcpy(pixels + row * stride, (const guint8 *)frame->data + row * frame->row_pitch, row_bytes);
    return gst_buffer_new_wrapped(pixels, info->size);
}

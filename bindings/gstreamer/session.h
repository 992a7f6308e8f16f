// What the source and the filter share: their properties, the model, and the player that makes their frames.
//
// A function that returns FALSE or NULL has posted an error on the bus.
#pragma once
#include <gst/video/video.h>
#include <rillet.h>

#define SESSION_CAPS GST_VIDEO_CAPS_MAKE("{ RGBx, BGRx, RGBA, BGRA, RGB }")
// The longest that a streaming thread sleeps before it looks for a flush or a change of state.
#define SESSION_POLL_SECONDS 0.02

typedef enum {
    PROP_MODEL = 1,
    PROP_DEVICE,
    PROP_PRECISION,
    PROP_RUNTIME_OPTIONS,
    PROP_LOAD_OPTIONS,
    PROP_OPTIONS,
    // These can change while the stream plays.
    PROP_PROMPT,
    PROP_SEED,
    PROP_STRENGTH,
    PROP_CONTROL_SCALE,
    PROP_UPDATES,
    // An element numbers its own properties from here.
    PROP_OWN,
} Property;

typedef struct {
    GstElement *element;
    // Guards the properties and `player`. The streaming thread alone changes `player`, so it reads that without the lock.
    GMutex lock;
    // Only the properties that were set are sent, so that the model's defaults decide the rest.
    GValue values[PROP_OWN];
    // A bit for each property that was set since the last player's request was made.
    guint unsent;
    rillet_model *model;
    rillet_player *player;
    // The frames of `player`.
    GstVideoInfo info;
    // The name of the stream's input, or NULL for none.
    gchar *input;
    gboolean is_paced;
} Session;

void session_install_properties(GObjectClass *object_class, gboolean has_input);
void session_init(Session *self, GstElement *element);
void session_clear(Session *self);
void session_set_property(Session *self, Property property, const GValue *value);
void session_get_property(Session *self, Property property, GValue *value, GParamSpec *spec);

// Posts and releases an error of the library's. It gives TRUE if there was none.
gboolean session_check(Session *self, rillet_error *error);
guint32 session_pixel_format(const GstVideoInfo *info);

// Loads the model, and starts the player with caps that the peer of `source` takes. So a bad request fails the change of state. An error
// that a streaming thread posted at once could come before gst-launch-1.0 listens, which would then wait for ever.
gboolean session_open(Session *self, GstPad *source);
void session_close(Session *self);

// Takes `allowed`, and gives the caps among them that are nearest to the model's own. It may start the player to learn the size.
GstCaps *session_fixate(Session *self, GstCaps *allowed);
// Whether the player makes such frames.
gboolean session_plays(const Session *self, const GstVideoInfo *info);
// Starts the video from its beginning, unless the player already makes such frames.
gboolean session_play(Session *self, const GstVideoInfo *info);
void session_stop(Session *self);

// Waits a moment for a frame, and takes it if it has come.
gboolean session_take(Session *self, rillet_player_frame *frame);
GstBuffer *session_buffer_of(Session *self, const rillet_player_frame *frame);
// A number from the description of the player's stream, or 0 if it has none.
gint64 session_stream_number(Session *self, const char *name);

// An application around a pipeline:  gstreamer_host PIPELINE [ACTION...]
//
// It prints a line of JSON for each frame that reaches the fakesink `sink`, and for each event that matters. The actions run in turn:
//   frames:N                     waits for N more frames; the pipeline holds the last until the next action has been taken
//   set:ELEMENT:PROPERTY:VALUE   seek:MILLISECONDS   pause:MILLISECONDS   latency   restart   end (waits for the end of the stream)
#include <gst/video/video.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static GstElement *pipeline;
static GMutex lock;
static GCond changed;
// The frames that may still pass; negative for any number.
static int allowed;
static gboolean is_flushing;

static void allow(int frames, gboolean flushes) {
    g_mutex_lock(&lock);
    allowed = frames, is_flushing = flushes;
    g_cond_broadcast(&changed);
    g_mutex_unlock(&lock);
}

static void print_frame(GstPad *pad, GstBuffer *buffer) {
    GstCaps *caps = gst_pad_get_current_caps(pad);
    GstVideoInfo info;
    GstVideoFrame frame;
    if (!gst_video_info_from_caps(&info, caps) || !gst_video_frame_map(&frame, &info, buffer, GST_MAP_READ)) abort();
    // The last row shows a wrong stride.
    int pixel[3];
    for (int colour = 0; colour < 3; colour++)
        pixel[colour] = ((guint8 *)GST_VIDEO_FRAME_COMP_DATA(&frame, colour))[(info.height - 1) * info.stride[0]];
    const GstClockTime now = gst_element_get_current_running_time(pipeline);
    printf("{\"time\": %.6f, \"duration\": %.6f, \"now\": %.6f, \"size\": [%d, %d], \"pixel\": [%d, %d, %d], \"discont\": %d}\n",
           GST_BUFFER_PTS(buffer) / 1e9, GST_BUFFER_DURATION(buffer) / 1e9, now / 1e9, info.width, info.height, pixel[0], pixel[1],
           pixel[2], GST_BUFFER_IS_DISCONT(buffer));
    gst_video_frame_unmap(&frame);
    gst_caps_unref(caps);
}

static GstPadProbeReturn on_data(GstPad *pad, GstPadProbeInfo *probe, G_GNUC_UNUSED void *user) {
    if (!(probe->type & GST_PAD_PROBE_TYPE_BUFFER)) {
        const GstEventType type = GST_EVENT_TYPE(probe->data);
        if (type == GST_EVENT_FLUSH_START || type == GST_EVENT_FLUSH_STOP) allow(0, type == GST_EVENT_FLUSH_START);
        return GST_PAD_PROBE_OK;
    }
    g_mutex_lock(&lock);
    while (!allowed && !is_flushing) g_cond_wait(&changed, &lock);
    if (!is_flushing) print_frame(pad, probe->data), allowed--;
    g_mutex_unlock(&lock);
    return GST_PAD_PROBE_OK;
}

// Handles messages until the frames that were allowed have passed. It gives FALSE at the end of the stream or at an error.
static gboolean run(int frames) {
    GstBus *bus = gst_element_get_bus(pipeline);
    gboolean goes_on = TRUE;
    for (allow(frames, FALSE); goes_on && g_atomic_int_get(&allowed);) {
        GstMessage *message = gst_bus_timed_pop(bus, 2 * GST_MSECOND);
        if (!message) continue;
        const gboolean is_error = message->type == GST_MESSAGE_ERROR;
        if (is_error || message->type == GST_MESSAGE_WARNING) {
            GError *error;
            (is_error ? gst_message_parse_error : gst_message_parse_warning)(message, &error, NULL);
            printf("{\"%s\": \"%s\"}\n", is_error ? "error" : "warning", g_strdelimit(error->message, "\"\\\n", ' '));
            g_error_free(error);
        }
        if (message->type == GST_MESSAGE_EOS) puts("{\"end\": true}");
        if (message->type == GST_MESSAGE_LATENCY) gst_bin_recalculate_latency(GST_BIN(pipeline));
        goes_on = !is_error && message->type != GST_MESSAGE_EOS;
        gst_message_unref(message);
    }
    gst_object_unref(bus);
    return goes_on;
}

static void stop(void) {
    allow(0, TRUE);
    gst_element_set_state(pipeline, GST_STATE_NULL);
    allow(0, FALSE);
}

static void act(char **words) {
    const int number = words[1] ? atoi(words[1]) : 0;
    if (!strcmp(words[0], "frames") || !strcmp(words[0], "end")) {
        run(words[1] ? number : -1);
    } else if (!strcmp(words[0], "set")) {
        GstElement *element = gst_bin_get_by_name(GST_BIN(pipeline), words[1]);
        gst_util_set_object_arg(G_OBJECT(element), words[2], words[3]);
        gst_object_unref(element);
    } else if (!strcmp(words[0], "seek")) {
        const gboolean is_done = gst_element_seek_simple(pipeline, GST_FORMAT_TIME, GST_SEEK_FLAG_FLUSH, number * GST_MSECOND);
        printf("{\"seek\": %d}\n", is_done);
    } else if (!strcmp(words[0], "pause")) {
        gst_element_set_state(pipeline, GST_STATE_PAUSED);
        g_usleep(1000ul * (gulong)number);
        gst_element_set_state(pipeline, GST_STATE_PLAYING);
    } else if (!strcmp(words[0], "restart")) {
        stop();
        gst_element_set_state(pipeline, GST_STATE_PLAYING);
    } else {
        GstQuery *query = gst_query_new_latency();
        GstClockTime least = 0;
        gboolean is_live = FALSE;
        if (gst_element_query(pipeline, query)) gst_query_parse_latency(query, &is_live, &least, NULL);
        printf("{\"latency\": %.6f, \"live\": %d}\n", least / 1e9, is_live);
        gst_query_unref(query);
    }
}

int main(int argc, char **argv) {
    gst_init(NULL, NULL);
    GError *error = NULL;
    pipeline = gst_parse_launch(argv[1], &error);
    if (error) return fprintf(stderr, "%s\n", error->message), 2;
    GstElement *sink = gst_bin_get_by_name(GST_BIN(pipeline), "sink");
    GstPad *pad = gst_element_get_static_pad(sink, "sink");
    gst_pad_add_probe(pad, GST_PAD_PROBE_TYPE_BUFFER | GST_PAD_PROBE_TYPE_EVENT_FLUSH, on_data, NULL, NULL);
    gst_element_set_state(pipeline, GST_STATE_PLAYING);
    for (int index = 2; index < argc; index++) {
        char **words = g_strsplit(argv[index], ":", 4);
        act(words);
        g_strfreev(words);
    }
    stop();
    gst_object_unref(pad);
    gst_object_unref(sink);
    gst_object_unref(pipeline);
    gst_deinit();
    return 0;
}
